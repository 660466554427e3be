"""Mamba's selective scan, with its softplus and its gate. It is FP32 in every graph.

`u`, `delta`, `z` and `y` are [T, batch, inner]; `B` and `C` are [T, batch, state];
`A` is [state, inner]; `D` is [inner].
"""

from edge.ops.layer import Op

_BODY = """
    third = Constant <value = int64[1] {2}> ()
    fourth = Constant <value = int64[1] {3}> ()
    # Softplus, expanded: ONNX Runtime's Softplus is five times slower. Above 20 it equals its input.
    one = Constant <value = float {1}> ()
    twenty = Constant <value = float {20}> ()
    clamped = Min (delta, twenty)
    exponential = Exp (clamped)
    incremented = Add (exponential, one)
    logarithm = Log (incremented)
    step = Max (logarithm, delta)
    scaled_input = Mul (step, u)
    steps = Unsqueeze (step, third)
    scaled_inputs = Unsqueeze (scaled_input, third)
    B_columns = Unsqueeze (B, fourth)
    C_rows = Unsqueeze (C, third)

    batch = Shape <start = 1, end = 2> (u)
    state_by_inner = Shape (A)
    state_shape = Concat <axis = 0> (batch, state_by_inner)
    h_start = ConstantOfShape <value = float[1] {0}> (state_shape)
    h_end, readouts = Scan (h_start, steps, scaled_inputs, B_columns, C_rows) <
        num_scan_inputs = 4,
        body = advance (h, step_t, scaled_input_t, B_t, C_t) => (h_next, readout_t) {
            exponent = Mul (step_t, A)
            decay = Exp (exponent)
            decayed = Mul (decay, h)
            added = Mul (B_t, scaled_input_t)
            h_next = Add (decayed, added)
            readout_t = MatMul (C_t, h_next)
        }
    >

    readout = Squeeze (readouts, third)
    skip = Mul (u, D)
    ungated = Add (readout, skip)
    z_sigmoid = Sigmoid (z)
    gate = Mul (z, z_sigmoid)
    y = Mul (ungated, gate)
"""

SELECTIVE_SCAN = Op("SelectiveScan", ("u", "delta", "B", "C", "z"), lambda _: _BODY)
