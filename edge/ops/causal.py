"""Mamba's causal convolution with its SiLU, on x [T, batch, inner].

`taps` is [width, inner], and its last row multiplies the current step. Summing shifted slices avoids two transposes.
"""

from edge.ops.layer import Layer, Op


def _build_body(layer: Layer) -> str:
    width, steps = layer.settings["width"], layer.settings["steps"]
    terms = [
        f"""
        start_{k} = Constant <value = int64[1] {{{k}}}> ()
        stop_{k} = Constant <value = int64[1] {{{k + steps}}}> ()
        shifted_{k} = Slice (padded, start_{k}, stop_{k}, time)
        tap_{k} = Gather (taps, start_{k})
        term_{k} = Mul (shifted_{k}, tap_{k})
        total_{k} = Add ({f"total_{k - 1}" if k else "bias"}, term_{k})
        """
        for k in range(width)
    ]
    return f"""
        time = Constant <value = int64[1] {{0}}> ()
        pads = Constant <value = int64[6] {{{width - 1}, 0, 0, 0, 0, 0}}> ()
        padded = Pad (x, pads)
        {"".join(terms)}
        gate = Sigmoid (total_{width - 1})
        y = Mul (total_{width - 1}, gate)
    """


CAUSAL_CONVOLUTION = Op("CausalConv", ("x",), _build_body)
