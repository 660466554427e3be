import numpy as np
import pytest

from edge.gpu.scan import CudaScan
from tests.gpu.support import launch_kernel
from tests.support import make_scan_inputs, make_stiff_scan_inputs, scan_in_float64


@pytest.mark.parametrize(
    "inputs",
    [
        make_scan_inputs(60, 2, 64, 16),
        make_scan_inputs(33, 3, 45, 7),
        make_scan_inputs(17, 1, 3, 80),
        make_stiff_scan_inputs(),
    ],
    ids=["paper's state", "ragged", "large state", "stiff"],
)
def test_scan_matches_float64_loop(stream, inputs):
    named = dict(zip(("u", "delta", "A", "B", "C", "D", "z"), inputs, strict=True))
    y = launch_kernel(stream, CudaScan(*named["u"].shape, len(named["A"])), named, named["u"].shape, np.float32)
    np.testing.assert_allclose(y, scan_in_float64(*inputs), rtol=1e-4, atol=1e-4)
