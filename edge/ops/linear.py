"""x [..., inputs] times `weights` [inputs, outputs], plus an optional `bias`."""

from edge.ops.layer import Layer, Op


def _build_body(layer: Layer) -> str:
    if "bias" not in layer.inputs:
        return "y = MatMul (x, weights)"
    return """
        product = MatMul (x, weights)
        y = Add (product, bias)
    """


LINEAR = Op("Linear", ("x",), _build_body, weights={"weights": 1})
