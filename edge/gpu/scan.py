"""The selective scan kernel's launch configuration."""

import math
from collections.abc import Mapping

from edge.gpu.cuda import Kernel, get_gpu
from edge.gpu.signatures import SCAN_INPUTS

CHANNELS, LANES = 32, 4


class CudaScan:
    def __init__(self, steps: int, batch: int, inner: int, state: int) -> None:
        sizes = {"STEPS": steps, "BATCH": batch, "INNER": inner, "STATE": state}
        function = get_gpu().load_function("scan", "scan", sizes | {"CHANNELS": CHANNELS, "LANES": LANES})
        self._kernel = Kernel(function, (math.ceil(inner / CHANNELS), batch), CHANNELS * LANES)

    def launch(self, stream: int, inputs: Mapping[str, int], y: int) -> None:
        """`inputs` contains the device address for each name in `SCAN_INPUTS`."""
        self._kernel.launch(stream, [*(inputs[name] for name in SCAN_INPUTS), y])
