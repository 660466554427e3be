"""A bidirectional GRU or LSTM layer: `gates` [T, batch, 2 * G * hidden] to [T, batch, 2 * hidden].

`gates` contains the input projections of both directions, with G gates in PyTorch's order. Each direction has its
`weights` [hidden, G * hidden] and its `bias`. `zeros` [batch, hidden] is the initial state, in the graph's dtype.
"""

from functools import partial

from edge.ops.layer import Layer, Op

DIRECTIONS = ("fwd", "bwd")
STATE_RANGE = 1.0  # an output lies within (-1, 1)

# @ is a placeholder for the direction. A cell maps x_@ (input) and recurrent_@ (from h_@) to the next states.
_GRU_CELL = """
    xr_@, xz_@, xn_@ = Split <axis = 1, num_outputs = 3> (x_@)
    hr_@, hz_@, hn_@ = Split <axis = 1, num_outputs = 3> (recurrent_@)
    r_sum_@ = Add (xr_@, hr_@)
    z_sum_@ = Add (xz_@, hz_@)
    r_@ = Sigmoid (r_sum_@)
    z_@ = Sigmoid (z_sum_@)
    reset_@ = Mul (r_@, hn_@)
    n_sum_@ = Add (xn_@, reset_@)
    n_@ = Tanh (n_sum_@)
    difference_@ = Sub (h_@, n_@)
    retained_@ = Mul (z_@, difference_@)
    h_next_@ = Add (n_@, retained_@)
"""
_LSTM_CELL = """
    sums_@ = Add (x_@, recurrent_@)
    i_sum_@, f_sum_@, g_sum_@, o_sum_@ = Split <axis = 1, num_outputs = 4> (sums_@)
    i_@ = Sigmoid (i_sum_@)
    f_@ = Sigmoid (f_sum_@)
    g_@ = Tanh (g_sum_@)
    o_@ = Sigmoid (o_sum_@)
    retained_@ = Mul (f_@, c_@)
    added_@ = Mul (i_@, g_@)
    c_next_@ = Add (retained_@, added_@)
    c_tanh_@ = Tanh (c_next_@)
    h_next_@ = Mul (o_@, c_tanh_@)
"""


def _build_body(states: tuple[str, ...], cell: str, _: Layer) -> str:
    def format_states(pattern: str) -> str:
        return ", ".join(pattern.format(state) for state in states)

    scan = f"""
        {format_states("{}_end_@")}, outputs_@ = Scan ({format_states("zeros")}, inputs_@) <
            num_scan_inputs = 1,
            body = advance_@ ({format_states("{}_@")}, x_@) => ({format_states("{}_next_@")}, output_@) {{
                product_@ = MatMul (h_@, weights_@)
                recurrent_@ = Add (product_@, bias_@)
                {cell}
                output_@ = Identity (h_next_@)
            }}
        >
    """
    # Time is reversed by slicing, since not every runtime can run a Scan backwards.
    return f"""
        time = Constant <value = int64[1] {{0}}> ()
        last = Constant <value = int64[1] {{-1}}> ()
        past_first = Constant <value = int64[1] {{-2147483647}}> ()
        inputs_fwd, gates_bwd = Split <axis = 2, num_outputs = 2> (gates)
        inputs_bwd = Slice (gates_bwd, last, past_first, time, last)
        {"".join(scan.replace("@", direction) for direction in DIRECTIONS)}
        y_bwd = Slice (outputs_bwd, last, past_first, time, last)
        y = Concat <axis = 2> (outputs_fwd, y_bwd)
    """


_WEIGHTS = {f"weights_{direction}": 1 for direction in DIRECTIONS}
GRU = Op("BiGRU", ("gates",), partial(_build_body, ("h",), _GRU_CELL), _WEIGHTS, STATE_RANGE)
LSTM = Op("BiLSTM", ("gates",), partial(_build_body, ("h", "c"), _LSTM_CELL), _WEIGHTS, STATE_RANGE)
