import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

from tvta.jit import functions
from tvta.jit.compiler import run_kernel
from tvta.jit.language import INT32, vector_loop


def apply_function(a, name):
    for index, lanes in vector_loop(a.size, 8):
        a.y.store(index, getattr(functions, name)(a.x.load(index, lanes)))


def compare_with_zero(a):
    x = a.x.load(0, 4)
    for row, result in enumerate((x == 0, x != 0, x <= 0, x > 0)):
        a.y.store(4 * row, result.to(INT32))


@pytest.mark.parametrize(
    ("name", "reference", "floor"),
    [("sigmoid", special.expit, 1e-29), ("softplus", lambda x: np.logaddexp(0, x), 1e-29), ("tanh", np.tanh, 3e-7)],
)
def test_elementary_functions_have_fp32_precision(name, reference, floor):
    x = np.float32([-1e30, 1e30, -200, 200, 0, np.nan, *np.linspace(-20, 20, 4093)])
    run_kernel(apply_function, name, x=x, y=(y := np.empty_like(x)), size=len(x))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, reference(x.astype(float)), rtol=2e-6, atol=floor)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float32])
def test_comparisons_match_numpy(dtype):
    x = np.int8([0, 1, -1, 0]).astype(dtype)
    run_kernel(compare_with_zero, x=x, y=(y := np.empty((4, 4), np.int32)))
    np.testing.assert_array_equal(y, [x == 0, x != 0, x <= 0, x > 0])


def test_cache_is_reused_until_source_changes_and_tolerates_corruption(tmp_path):
    script = tmp_path / "source" / "add.py"
    script.parent.mkdir()
    code = """
import numpy as np
from tvta.jit.compiler import run_kernel
def add(a):
    a.x.store(0, a.x.load() + {})
run_kernel(add, x=(x := np.array([10])))
print(x[0])
"""

    def run_script(cache, amount=1):
        script.write_text(code.format(amount))
        output = subprocess.check_output([sys.executable, script], env=os.environ | {"XDG_CACHE_HOME": str(cache)})
        assert int(output) == 10 + amount
        return {path: (path.stat().st_ino, path.read_bytes()) for path in tmp_path.glob("tvta/*")}

    first = run_script(tmp_path)
    assert len(first) == 1 and run_script(tmp_path) == first
    (corrupted,) = first
    corrupted.write_bytes(first[corrupted][1][:-100])
    assert run_script(tmp_path)[corrupted][1] == first[corrupted][1]
    assert len(run_script(tmp_path, amount=2)) == 2
    run_script(corrupted)  # the cache path is a file instead of a directory
