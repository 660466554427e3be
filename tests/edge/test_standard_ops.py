"""The kernels of standard ONNX nodes, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import ModelProto, helper

from edge.cpu.kernels.targets import get_host_target
from edge.cpu.program import Program
from edge.graph import GraphEditor
from edge.ops import Layer
from edge.ops.linear import LINEAR
from edge.weights import StoredArrays
from tests.support import make_value_info, run_as_stored

pytestmark = pytest.mark.skipif(not get_host_target(), reason="no kernels for this processor")
SHAPE = (3, 4, 21)
ROW = np.linspace(1, 2, 21, dtype=np.float32)


def assert_equal_to_onnx_runtime(op_type, *others, order=(0, 1, 2), outputs=1, has_kernel=True, **attributes):
    """The node reads a linear layer's output, whose rows are padded, through a transpose."""
    editor, rng = GraphEditor(ModelProto()), np.random.default_rng(0)
    x = np.float32(rng.normal(0, 3, [SHAPE[order.index(axis)] for axis in range(3)]))
    weights = editor.add_constant("weights", np.eye(x.shape[-1], dtype=np.float32))
    view = editor.add_node(
        "Transpose", [editor.add_layer(Layer(LINEAR, "same", {"x": "x", "weights": weights}, "same"))], perm=order
    )
    inputs = [
        view if value is ... else "" if value is None else editor.add_constant("c", np.array(value)) for value in others
    ]
    names = [f"y{index}" for index in range(outputs)]
    editor.copy_node(helper.make_node(op_type, [view, *inputs], names, **attributes))
    editor.source.graph.name, editor.inputs = "one", [make_value_info("x", shape=x.shape)]
    editor.outputs = list(map(make_value_info, names))
    model = editor.build_model()
    program = Program(model, StoredArrays(model), get_host_target(), 2)
    assert ("ONNX Runtime" not in program.providers) == has_kernel
    for scaled in (x, -2 * x):  # the second is a replay
        for actual, expected in zip(program.run(x=scaled), run_as_stored(model, scaled), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
@pytest.mark.parametrize(
    ("op_type", "others", "attributes"),
    [
        *((name, [], {}) for name in ("Identity", "Relu", "Sigmoid", "Tanh", "Transpose", "Softmax", "ReduceSum")),
        ("Add", [ROW], {}),
        ("Sub", [np.float32([[1], [2], [3], [4]])], {}),
        ("Mul", [...], {}),
        ("Div", [np.float32(3)], {}),
        ("Reshape", [[0, -1]], {}),
        ("Reshape", [[12, 7, 3]], {"allowzero": 1}),
        ("Unsqueeze", [[-1, 1]], {}),
        ("Squeeze", [], {}),
        ("Split", [], {"axis": -1, "num_outputs": 2, "outputs": 2}),
        ("Split", [[1, 3]], {"axis": 1, "outputs": 2}),
        ("Concat", [..., np.ones(SHAPE, np.float32)], {"axis": -2}),
        ("Pad", [[1, 0, -2, 0, 2, 3]], {}),
        ("Pad", [[1, 2], np.float32(5), [-1]], {"mode": "constant"}),
        ("Pad", [[1, 0, 0, 1, 0, 0]], {"mode": "reflect", "has_kernel": False}),
        ("ReduceMean", [[0, -1]], {"keepdims": 0}),
        ("ReduceSum", [[1]], {}),
        ("ReduceSum", [], {"noop_with_empty_axes": 1}),
        ("Softmax", [], {"axis": 0}),
        ("LayerNormalization", [ROW, -ROW], {"epsilon": 0.1}),
        ("LayerNormalization", [ROW], {}),
        ("LayerNormalization", [np.ones(SHAPE[1:], np.float32)], {"axis": 1, "has_kernel": False}),
        ("Erf", [], {"has_kernel": False}),
    ],
)
def test_node_matches_onnx_runtime(op_type, others, attributes, order):
    assert_equal_to_onnx_runtime(op_type, *others, order=order, **attributes)


@given(
    st.integers(-30, 30),
    st.integers(-30, 30) | st.just(-(2**63) + 1),
    st.sampled_from([-3, -1, 1, 2]),
    st.integers(-3, 2),
)
def test_slice_clamps_bounds(start, end, step, axis):
    assert_equal_to_onnx_runtime("Slice", [start], [end], [axis], [step])
