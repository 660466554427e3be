"""Incremental encoding of an utterance's frames."""

import numpy as np
from numpy.typing import NDArray

from edge.backend import Backend, DecoderOutputs, State, select_frames_to_encode
from tvta.voxels import Voxels

MIN_BATCH_FRAMES = 3  # each encoder call reads all weights, so smaller batches cost much more per frame


class FrameCache:
    """Caches the encoder features of an utterance's leading frames while their voxels stay unchanged."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._context = backend, backend.manifest.context_frames
        self._padded: Voxels = np.zeros((0, *backend.voxel_config.shape[1:]), np.uint8)  # the encoder's input
        self._features: list[NDArray[np.float32]] = []  # one per frame
        self._states: dict[int, State] = {0: None}  # of a spiking encoder, by number of frames encoded

    def encode_prefix(self, voxels: Voxels, complete_frames: int) -> None:
        """Encode the frames that depend only on the first `complete_frames` of `voxels`."""
        repeats = self._update_voxels(voxels)
        stop = min(complete_frames - self._context, len(repeats))
        if stop >= len(self._features) + MIN_BATCH_FRAMES:
            self._encode_until(stop)

    def infer(self, voxels: Voxels) -> DecoderOutputs:
        """Equivalent to `Backend.infer`."""
        repeats = self._update_voxels(voxels)
        if len(repeats) > len(self._features):
            self._encode_until(len(repeats))
        return self._backend.decode(np.stack(self._features).repeat(repeats, axis=0))

    def _update_voxels(self, voxels: Voxels) -> list[int]:
        """Invalidate the features whose input changed. Returns the repeat count of each frame to encode."""
        padded, repeats = select_frames_to_encode(voxels, self._context)
        overlap = min(len(padded), len(self._padded))
        changed = np.flatnonzero((padded[:overlap] != self._padded[:overlap]).any((1, 2, 3)))
        valid_count = min(len(self._features), max(0, int(changed.min(initial=overlap)) - 2 * self._context))
        if any(state is not None for state in self._states.values()):  # a spiking encoder resumes from a saved state
            valid_count = max(count for count in self._states if count <= valid_count)
        del self._features[valid_count:]
        self._states = {count: state for count, state in self._states.items() if count <= valid_count}
        self._padded = padded
        return repeats

    def _encode_until(self, stop: int) -> None:
        start = len(self._features)
        frames = self._padded[start : stop + 2 * self._context]
        features, self._states[stop] = self._backend.encode_with_state(self._states.get(start), frames)
        self._features.extend(features)
