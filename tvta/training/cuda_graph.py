"""Replaying a training step as one CUDA graph, so that its speed does not depend on Python's launch overhead."""

from collections.abc import Callable

import torch
from torch import Tensor

from tvta.util.log import log_info

Losses = dict[str, Tensor]


class GraphedStep:
    """Calls `step` once, captures it, and replays it on later calls. Input shapes must never change."""

    def __init__(self, step: Callable[..., Losses]) -> None:
        self._step = step
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._losses: Losses = {}

    def __call__(self, *inputs: Tensor) -> Losses:
        """The next call overwrites the returned tensors."""
        if not self._inputs:
            return self._run_and_capture(inputs)
        if self._graph is None:
            return self._step(*inputs)
        for static_input, value in zip(self._inputs, inputs, strict=True):
            if value.shape != static_input.shape:
                raise ValueError(f"the graph was captured for shape {static_input.shape}, not {value.shape}")
            static_input.copy_(value)
        self._graph.replay()
        return self._losses

    def _run_and_capture(self, inputs: tuple[Tensor, ...]) -> Losses:
        """The eager call is a real step. It also compiles kernels and creates state, which a capture cannot do."""
        self._inputs = [value.clone() for value in inputs]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            losses = self._step(*self._inputs)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        try:
            # The loader's thread pins memory during the capture, which the default error mode forbids.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._losses = self._step(*self._inputs)
        except RuntimeError as error:  # for example, the graph's memory pool does not fit
            log_info(f"The training step runs without a CUDA graph, because its capture failed: {error}")
        else:
            self._graph = graph
        return losses
