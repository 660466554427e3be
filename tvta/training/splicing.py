"""Augmentation that recombines frames. Each public function takes and returns views, [views, frames, 2, H, W]."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tvta.voxels import Voxels

SPLICE_RANGE = (0.35, 0.65)  # as a fraction of a clip's length
MAX_END_FRAMES, MAX_END_FRACTION = 3, 1 / 3  # the limits on the length of an end in `swap_ends`
MAX_INTERVAL_FRAMES, MAX_INTERVAL_FRACTION = 5, 0.45  # the same for `replace_context` and `swap_middle`
MAX_SKIPPED_FRAMES = 3  # at a donor's ends, which contain parts of its own adjacent words


def splice_clips(first: Voxels, second: Voxels, rng: Generator) -> Voxels:
    """The start of `first`, then the end of `second`."""
    cut = rng.uniform(*SPLICE_RANGE)
    pairs = zip(first, second, strict=True)
    return _concatenate([(_slice_fraction(a, 0, cut), _slice_fraction(b, cut, 1)) for a, b in pairs], first)


def join_across_boundary(first: Voxels, second: Voxels, rng: Generator) -> Voxels:
    """The end of `first`, then the start of `second`."""
    cut = rng.uniform(*SPLICE_RANGE)
    pairs = zip(first, second, strict=True)
    return _concatenate([(_slice_fraction(a, cut, 1), _slice_fraction(b, 0, cut)) for a, b in pairs], first)


def swap_ends(views: Voxels, donor: Voxels, probability: float, rng: Generator) -> Voxels:
    """Replace each end, with `probability`, by frames from a random position in `donor`.

    A clip's ends contain parts of the adjacent words, which a model would otherwise learn from a small data set.
    """
    head, tail = _sample_lengths(views, MAX_END_FRAMES, MAX_END_FRACTION, rng, 2) * (rng.random(2) < probability)
    head_position, tail_position = rng.random(2)
    pieces = []
    for view, other in zip(views, donor, strict=True):
        middle = view[head : max(head, _count_frames(view) - tail)]
        pieces.append((_slice_frames(other, head_position, head), middle, _slice_frames(other, tail_position, tail)))
    return _concatenate(pieces, views)


def replace_context(views: Voxels, donor: Voxels, probability: float, rng: Generator) -> Voxels:
    """With `probability` each, replace the start by the end of `donor`, and the end by the start of `donor`.

    This simulates coarticulation, in which the adjacent words affect much of a short word.
    """
    lengths = _sample_lengths(views, MAX_INTERVAL_FRAMES, MAX_INTERVAL_FRACTION, rng, 2)
    head, tail = lengths * (rng.random(2) < probability)
    head_skip, tail_skip = rng.integers(MAX_SKIPPED_FRAMES + 1, size=2)
    pieces = []
    for view, other in zip(views, donor, strict=True):
        middle, length = view[head : max(head, _count_frames(view) - tail)], _count_frames(other)
        head_start, tail_start = max(0, length - head - head_skip), max(0, min(tail_skip, length - tail))
        pieces.append((other[head_start : head_start + head], middle, other[tail_start : tail_start + tail]))
    return _concatenate(pieces, views)


def swap_middle(views: Voxels, donor: Voxels, rng: Generator) -> Voxels:
    """Replace a random interval by one of `donor`, so that the prediction cannot depend on a single interval."""
    (length,) = _sample_lengths(views, MAX_INTERVAL_FRAMES, MAX_INTERVAL_FRACTION, rng, 1)
    position, donor_position = rng.random(2)
    swapped = views.copy()
    for view, other in zip(swapped, donor, strict=True):
        _slice_frames(view, position, length)[:] = _slice_frames(other, donor_position, length)
    return swapped


def reverse_time(views: Voxels) -> Voxels:
    """Reversal inverts each brightness change, so the polarity channels are swapped too."""
    return _concatenate([(_slice_fraction(view, 0, 1)[::-1, ::-1],) for view in views], views)


def _sample_lengths(views: Voxels, max_frames: int, max_fraction: float, rng: Generator, count: int) -> NDArray:
    """`count` lengths, from 1 frame up to the lower of the two limits."""
    max_length = max(1, min(max_frames, int(max_fraction * _count_frames(views[-1]))))
    return rng.integers(1, max_length + 1, count)


def _count_frames(view: Voxels) -> int:
    """Up to the last frame that contains an event."""
    has_events = view.reshape(len(view), -1).any(1)
    return int(np.flatnonzero(has_events).max(initial=0)) + 1


def _slice_fraction(view: Voxels, start: float, stop: float) -> Voxels:
    """The frames between the fractions `start` and `stop` of the clip's length."""
    length = _count_frames(view)
    return view[round(start * length) : round(stop * length)]


def _slice_frames(view: Voxels, position: float, length: int) -> Voxels:
    """`length` consecutive frames. `position` runs from 0, at the clip's start, up to 1, at its end."""
    start = int(position * max(1, _count_frames(view) - length + 1))
    return view[start : start + length]


def _concatenate(pieces: Sequence[Sequence[Voxels]], template: Voxels) -> Voxels:
    """Join each view's `pieces`, truncated or zero-padded to the shape of `template`."""
    views = np.zeros_like(template)
    for view, parts in zip(views, pieces, strict=True):
        frames = np.concatenate(parts)[: len(view)]
        view[: len(frames)] = frames
    return views
