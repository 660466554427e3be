"""The interface of an inference backend."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.bundle import Manifest
from edge.threads import map_in_parallel
from tvta.errors import TvtaError
from tvta.events import Events
from tvta.voxels import Voxels, voxelize

# The decoder's outputs for one clip: word logits [1, words] and, with VGA, viseme logits [1, segments, labels].
DecoderOutputs = list[NDArray[np.float32]]

State = NDArray[np.float32] | None  # a spiking encoder's potentials; a conventional one has none


class Backend(ABC):
    name: str
    detail: str
    threads: int | None = None  # None means one per core

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.words, self.voxel_config = manifest, tuple(manifest.vocabulary), manifest.voxels

    def __str__(self) -> str:
        return f"{self.name} ({self.detail}), {self.manifest.precision}"

    @abstractmethod
    def encode(self, padded: Voxels) -> NDArray[np.float32]:
        """Return the features [n, 1, locations, channels] of the n frames whose context is inside `padded`."""

    @abstractmethod
    def decode(self, features: NDArray[np.float32]) -> DecoderOutputs:
        """Run the decoder on the features of a whole clip."""

    def encode_with_state(self, state: State, padded: Voxels) -> tuple[NDArray[np.float32], State]:
        """`encode` from the membrane potentials `state` (None means zero). Also returns the new state."""
        return self.encode(padded), None

    def encode_clip(self, voxels: Voxels) -> NDArray[np.float32]:
        """Encode one clip, `voxels` [frames, 2, H, W]."""
        padded, repeats = select_frames_to_encode(voxels, self.manifest.context_frames)
        return self.encode(padded).repeat(repeats, axis=0)

    def infer(self, voxels: Voxels) -> DecoderOutputs:
        return self.decode(self.encode_clip(voxels))

    def recognize(self, word: Events) -> DecoderOutputs:
        """Voxelize and run the events of `word`, which are in the coordinates of the model's sensor."""
        return self.infer(voxelize(word, self.voxel_config))

    def to_host(self, events: Any) -> Any:
        """Return `events` in host memory."""
        if hasattr(events, "__cuda_array_interface__"):
            raise TvtaError(f"the events are on a GPU, but the backend is {self.name}; copy them to the host")
        return events

    def score(self, voxels: Voxels) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """[clips, frames, 2, H, W] to word logits [clips, words] and viseme logits [clips, segments, labels]."""
        outputs = map_in_parallel(self.infer, voxels, self.threads)
        logits, *viseme_logits = map(np.concatenate, zip(*outputs, strict=True))
        no_segments = np.zeros((len(voxels), 0, len(self.manifest.visemes)), np.float32)
        return logits, viseme_logits[0] if viseme_logits else no_segments


def pad_frames(voxels: Voxels, context: int) -> Voxels:
    """Add the empty frames that the encoder reads before and after a clip."""
    padded = np.zeros((len(voxels) + 2 * context, *voxels.shape[1:]), voxels.dtype)
    padded[context : context + len(voxels)] = voxels
    return padded


def frame_windows(voxels: Voxels, context: int) -> Voxels:
    """Each frame of a clip with its neighbours, as a spiking encoder's input at that step: [frames, depth, H, W]."""
    padded = pad_frames(voxels, context)
    return np.concatenate([padded[k : k + len(voxels)] for k in range(2 * context + 1)], 1)


def select_frames_to_encode(voxels: Voxels, context: int) -> tuple[Voxels, list[int]]:
    """Return the encoder's padded input, and the repeat count of each of its output frames.

    The trailing frames without an event in their context all have the same features, so only the first is encoded.
    """
    active_frames = voxels.reshape(len(voxels), -1).max(1).nonzero()[0]
    last_active_frame = int(active_frames[-1]) if len(active_frames) else 0
    count = min(len(voxels), last_active_frame + context + 2)
    return pad_frames(voxels[:count], context), [1] * (count - 1) + [len(voxels) - count + 1]
