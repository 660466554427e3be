"""Voxelizes a word on the GPU, since its events are a much smaller transfer than its voxels."""

import math

import numpy as np

from edge.gpu.cuda import Kernel, MirroredArray, fill_memory, get_gpu
from tvta.events import Events
from tvta.voxels import MAX_COUNT, VoxelConfig

STAGING_EVENTS = 1 << 18  # initial capacity
THREADS = 256


class GpuVoxelizer:
    """Call `submit` with the events, then `enqueue` or a CUDA graph that captured it."""

    def __init__(self, config: VoxelConfig, voxels_address: int, stream: int) -> None:
        """`voxels_address` is the device address of the float32 output."""
        self._config, self._voxels, self._stream = config, voxels_address, stream
        self._staging = MirroredArray([STAGING_EVENTS, 4], np.int32)  # rows of elapsed µs, x, y and polarity
        self._request = MirroredArray([2], np.int64)  # the rows' address, and their count
        self._request.host[:] = 0
        settings = ("frames", "bin_us", "margin_px", "crop_px", "cell_px")
        defines = {name.upper(): getattr(config, name) for name in settings}
        function = get_gpu().load_function("voxelize", "voxelize", defines | {"MAX_COUNT": MAX_COUNT})
        self._kernel = Kernel(function, (2 * get_gpu().multiprocessors, 1), THREADS)

    def submit(self, word: Events) -> None:
        """`word` is in the model's sensor coordinates. Frame 0 starts at its earliest event."""
        if len(word) > len(self._staging.host):
            self._staging = MirroredArray([len(word) * 3 // 2, 4], np.int32)
        rows = self._staging.host[: len(word)]
        if len(word):
            # Clamping to the end of the last frame keeps the elapsed time within int32.
            rows[:, 0] = np.minimum(word.t_us - word.t_us.min(), self._config.frames * self._config.bin_us)
            rows[:, 1], rows[:, 2], rows[:, 3] = word.x, word.y, word.on
            self._staging.copy_to_device(self._stream, rows.nbytes)
        self._request.host[:] = self._staging.address, len(word)

    def enqueue(self) -> None:
        """The submitted work is independent of the events, so a CUDA graph can capture it."""
        self._request.copy_to_device(self._stream)
        fill_memory(self._stream, self._voxels, 0, 4 * math.prod(self._config.shape))
        self._kernel.launch(self._stream, [self._request.address, self._voxels])
