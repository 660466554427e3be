"""The plugins' names and inputs, shared by the lowered graphs and the plugins. This does not import TensorRT."""

NAMESPACE, PLUGIN_VERSION = "tvta", "1"  # TensorRT finds a plugin by these and its name
SIGNATURES_VERSION = "2"  # increment when a name, an input or a layout changes; older engines then need a rebuild

SCAN = "SelectiveScan"
SCAN_INPUTS = ("u", "delta", "A", "B", "C", "D", "z")

# The plugins of a GRU or an LSTM, by weight bit width. The shape of the weights distinguishes the cell types.
RECURRENCE_OF_BITS = {4: "RecurrenceInt4", 8: "RecurrenceInt8", 16: "RecurrenceFp16", 32: "RecurrenceFp32"}


def get_recurrence_inputs(bits: int) -> tuple[str, ...]:
    return ("gates", "weights", "bias", *(("scales", "state_scale") if bits <= 8 else ()))


# Each plugin's input names, in the order of its node's inputs and its kernel's arguments.
INPUTS_OF = {SCAN: SCAN_INPUTS} | {name: get_recurrence_inputs(bits) for bits, name in RECURRENCE_OF_BITS.items()}
