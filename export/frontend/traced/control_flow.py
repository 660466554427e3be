"""Conditionals over nested tuples and dataclasses of tensors."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from export.frontend.reasons import get_reason_code
from export.frontend.tensor import Operand, Tensor, as_tensor, emit_if, select

logical_not = np.invert


def min(*scalars: Operand) -> Tensor:
    return reduce(np.minimum, scalars)


def max(*scalars: Operand) -> Tensor:
    return reduce(np.maximum, scalars)


def where(condition: Tensor, if_true: Any, if_false: Any) -> Any:
    return _map_leaves(lambda *leaves: select(condition, *map(_encode_leaf, leaves)), if_true, if_false)


def cond(condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    trees = []

    def trace_branch(branch: Callable[[], Any]) -> list[Tensor]:
        leaves: list[Any] = []
        trees.append(branch())
        _map_leaves(leaves.append, trees[-1])
        return list(map(_encode_leaf, leaves))

    outputs = iter(emit_if(condition, partial(trace_branch, if_true), partial(trace_branch, if_false)))
    return _map_leaves(lambda _: next(outputs), trees[0])


def _map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the corresponding leaves of `trees`, and return the results in the same structure."""
    first = trees[0]
    if hasattr(first, "__dataclass_fields__"):
        return type(first)(*_map_leaves(function, *(tuple(vars(tree).values()) for tree in trees)))
    if isinstance(first, tuple) and first:
        children = [_map_leaves(function, *subtrees) for subtrees in zip(*trees, strict=True)]
        return getattr(first, "_make", tuple)(children)
    return function(*trees)


def _encode_leaf(leaf: Any) -> Tensor:
    """A reason becomes its code, and () becomes an empty list of pixels."""
    if isinstance(leaf, str | None):
        return as_tensor(get_reason_code(leaf))
    return as_tensor(leaf, np.int64 if isinstance(leaf, tuple) else None)
