"""The parser of the engine inspector's text, on TensorRT 10.3's formats. tests/gpu/test_parser.py has real output."""

import pytest

from export.engines.precision import parse_node_precisions


def format_kernel(layer_type, input_type, name="kernel", weights="", metadata="[ONNX Layer: conv]"):
    inputs = f"{{ Name: x, Location: Device, Dimensions: [3,32,8,8], Format/Datatype: {input_type} }}"
    outputs = "{ Name: y, Location: Device, Dimensions: [3,32,8,8], Format/Datatype: Row major linear FP32 }"
    weights = weights and f'Weights: {{"Type": "{weights}", "Count": 9216}}, '
    tensors = f"Inputs: [ {inputs}], Outputs: [ {outputs}]"
    return f"Name: {name}, LayerType: {layer_type}, {tensors}, {weights}Metadata: {metadata}\n"


@pytest.mark.parametrize(
    ("layer_type", "input_type", "weights", "expected"),
    [
        ("CaskConvolution", "Thirty-two wide channel vectorized row major Int8 format", "Int8", "int8"),
        ("CaskConvActPool", "Channel major INT8 format where channel % 16 == 0", "", "int8"),
        ("CaskGemmConvolution", "Channel major FP16 format where channel % 8 == 0", "Half", "fp16"),
        ("CaskConvolution", "Row major linear FP32", "Float", "fp32"),
        ("CaskConvolution", "N/A due to dynamic shapes", "Int8", "int8"),
        ("CaskConvolution", "N/A due to dynamic shapes", "Half", "fp16"),
        ("correlation", "Int8", "", "int8"),
        ("gemm", "Half", "", "fp16"),
        ("fusion", "Float", "", "fp32"),
        ("CaskConvolution", "N/A due to dynamic shapes", "", None),
        ("gemm", "BFloat16", "", None),
        ("kgen", "Float", "", None),
        ("Reformat", "Row major linear FP32", "", None),
    ],
)
def test_kernel_precision_follows_first_operand(layer_type, input_type, weights, expected):
    precisions = parse_node_precisions(format_kernel(layer_type, input_type, weights=weights))
    assert precisions.get("conv") == (expected and {expected})


def test_fused_nodes_and_profiles_are_attributed():
    text = "Layers:\n" + format_kernel("CaskConvolution", "Int8", "a + relu || b", metadata="")
    text += format_kernel("CaskConvolution", "Half", "a [profile 1] + relu [profile 1]", metadata="")
    text += format_kernel("gemm", "Float", metadata="[ONNX Layer: c]\x1e[ONNX Layer: c_1]\x1f[ONNX Layer: d]")
    precisions = parse_node_precisions(text)
    assert [precisions[node] for node in ("a", "b", "c", "c_1", "d")] == [{"int8", "fp16"}, {"int8"}, *[{"fp32"}] * 3]
