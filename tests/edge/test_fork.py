import subprocess
import sys
from pathlib import Path

import pytest

ONNX_RUNTIME_BUNDLE = Path(__file__).parents[1] / "formats" / "v1" / "int8"

FORK_SCRIPT = """
import gc, os, signal, sys
import numpy as np
from edge import Recognizer

def compute_logits(recognizer):
    return recognizer.backend.infer(voxels)[0]

recognizer = Recognizer(sys.argv[1], "cpu", threads=4)
voxels = np.random.default_rng(0).poisson(0.1, recognizer.backend.voxel_config.shape).astype(np.uint8)
expected = compute_logits(recognizer)
for action in ("exit", "drop", "use", "open"):
    if not (child := os.fork()):
        signal.alarm(60)  # ends a child that hangs
        if action == "drop":
            del recognizer
            gc.collect()
        if action == "open":
            recognizer = Recognizer(sys.argv[1], "cpu", threads=4)
        if action in ("use", "open"):
            assert all(np.array_equal(compute_logits(recognizer), expected) for _ in range(3))
        sys.exit(0)
    print(action, os.waitpid(child, 0)[1], flush=True)
assert np.array_equal(compute_logits(recognizer), expected)
"""


@pytest.mark.parametrize("has_kernels", [False, True])
def test_forked_child_can_use_or_free_recognizer(has_kernels, int8_bundle):
    bundle = int8_bundle if has_kernels else ONNX_RUNTIME_BUNDLE
    output = subprocess.check_output([sys.executable, "-c", FORK_SCRIPT, bundle], text=True)
    assert output.splitlines() == ["exit 0", "drop 0", "use 0", "open 0"]
