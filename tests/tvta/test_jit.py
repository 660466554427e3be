"""The features of the kernel language that the front end depends on."""

import ctypes

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import binding

from tvta.jit.compiler import (
    GIL_RELEASE_COUNT,
    Processor,
    compile_to_assembly,
    get_signature,
    run_kernel,
    run_pass,
    trace_kernel,
)
from tvta.jit.functions import log
from tvta.jit.language import INT32, call_intrinsic, vector_loop
from tvta.jit.loops import LANES, accumulate_histogram, allocate_histogram, build_divider


def _divide_numbers(a):
    divide = build_divider(a.divisor)
    for index, lanes in vector_loop(a.count, LANES):
        a.quotients.store(index, divide(a.numbers.load(index, lanes)))


def _compute_log(a):
    for index, lanes in vector_loop(a.count, LANES):
        a.y.store(index, log(a.x.load(index, lanes)))


def _count_values(a):
    accumulate_histogram(a.counts, a.size, a.count, a.values.load)


def _check_gil(a):
    a.result.store(0, call_intrinsic("PyGILState_Check", INT32, 1))


@pytest.mark.parametrize(
    ("runner", "count", "is_held"), [(run_kernel, 1, 0), (run_pass, 1, 1), (run_pass, GIL_RELEASE_COUNT, 0)]
)
def test_only_short_pass_keeps_gil(runner, count, is_held):
    binding.add_symbol("PyGILState_Check", ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value)
    result = np.full(1, -1, np.int32)
    runner(_check_gil, result=result, count=count)
    assert result.item() == is_held


@given(st.integers(1, 2**19), st.lists(st.integers(1, 2**31 - 2), min_size=1, max_size=12))
def test_division_is_exact_around_multiples(divisor, multiples):
    numbers = (np.array(multiples)[:, None] * divisor + [-1, 0, 1]).ravel()
    quotients = np.empty(len(numbers), np.int32)
    run_kernel(_divide_numbers, numbers=numbers, count=len(numbers), divisor=np.int64(divisor), quotients=quotients)
    np.testing.assert_array_equal(quotients, numbers // divisor)


def test_logarithm_has_fp32_precision():
    x = np.concatenate([np.geomspace(1e-30, 1e30, 1001), np.linspace(0.5, 2, 1000)]).astype(np.float32)
    y = np.empty_like(x)
    run_kernel(_compute_log, x=x, y=y, count=len(x))
    np.testing.assert_allclose(y, np.log(x, dtype=np.float64), rtol=4 * 2**-23)


@given(st.integers(0, 700), st.integers(0, 50))
def test_histogram_counts_out_of_range_values_in_overflow_bins(count, size):
    values = np.random.default_rng(count).integers(-20, 70, count, np.int32)
    counts = allocate_histogram(size, np.int32)
    run_kernel(_count_values, values=values, count=count, size=size, counts=counts)
    np.testing.assert_array_equal(counts[:size], np.bincount(values[(values >= 0) & (values < size)], minlength=size))
    assert counts.sum() == count


@pytest.mark.parametrize(
    ("triple", "name", "division"),
    [("aarch64-linux-gnu", "cortex-a72", "fdiv"), ("x86_64-linux-gnu", "x86-64", "divps")],
)
def test_kernel_compiles_for_other_processors(triple, name, division):
    x = np.empty(0, np.float32)
    assert division in compile_to_assembly(
        trace_kernel(_compute_log, (), get_signature({"x": x, "y": x, "count": 0})), Processor(triple, name, "")
    )
