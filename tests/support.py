import subprocess
import sys

import numpy as np
import onnxruntime
import torch
from onnx import ModelProto, helper

from edge.cpu.program import Program
from edge.graph import GraphEditor
from edge.ops import Layer
from edge.weights import StoredArrays
from tvta.config import load_config
from tvta.model.network import TVTA


def make_event_array(t, x, y, p, types=("i8", "i2", "i2", "i1"), names="txyp"):
    columns = np.broadcast_arrays(*map(np.atleast_1d, (t, x, y, p)))
    array = np.empty(len(columns[0]), list(zip(names, types, strict=True)))
    for name, column in zip(names, columns, strict=True):
        array[name] = column
    return array


def make_random_model(*settings, preset="tiny"):
    """Every parameter and statistic is moved off its initial value, where a zero or a one could hide a fault."""
    torch.manual_seed(0)
    config = load_config(preset, settings=settings)
    model = TVTA(config.model, config.voxels, ["a", "b", "c"]).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.randn_like(tensor)
    return model


def make_random_voxels(config, clips=1, seed=0):
    return np.random.default_rng(seed).poisson(0.1, (clips, *config.shape)).astype(np.uint8)


def run_as_stored(model, *inputs):
    """Execute a graph node by node as it is written, with no rewriting or fusion."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {entry.name: x for entry, x in zip(model.graph.input, inputs, strict=True)})


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "tvta_cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def make_scan_inputs(steps=20, batch=3, inner=8, state=4, seed=0):
    rng = np.random.default_rng(seed)
    u, delta, z = rng.normal(size=(3, steps, batch, inner))
    B, C = rng.normal(size=(2, steps, batch, state))
    A, D = -rng.uniform(0.5, 4, (state, inner)), rng.normal(size=inner)
    return [x.astype(np.float32) for x in (u, delta, A, B, C, D, z)]


def make_stiff_scan_inputs():
    """Δ = 10 and A = -16 for 200 steps: the decay underflows to zero at once."""
    inputs = make_scan_inputs(steps=200)
    inputs[1][:], inputs[2][:] = 10, -16
    return inputs


def scan_in_float64(*inputs):
    u, delta, A, B, C, D, z = (x.astype(np.float64) for x in inputs)
    step, h, y = np.logaddexp(0, delta), 0, []
    for t in range(len(u)):
        h = np.exp(np.einsum("bd,nd->bnd", step[t], A)) * h + np.einsum("bd,bn,bd->bnd", step[t], B[t], u[t])
        y.append(np.einsum("bn,bnd->bd", C[t], h))
    return (np.array(y) + D * u) * z / (1 + np.exp(-z))


def build_layer_graph(op, inputs, parameters, settings=None, precision="fp32", output=np.float32):
    """A graph of one layer, from arrays by name. Its `inputs` vary, and its `parameters` are constants."""
    editor = GraphEditor(ModelProto())
    editor.source.graph.name = op.name
    editor.inputs = [make_value_info(name, x.dtype, x.shape) for name, x in inputs.items()]
    editor.outputs = [make_value_info("y", output)]
    constants = {name: editor.add_constant(name, x) for name, x in parameters.items()}
    editor.add_layer(Layer(op, "layer", {name: name for name in inputs} | constants, "y", settings or {}, precision))
    return editor.build_model()


def make_value_info(name, dtype=np.float32, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def run_on_target(target, model, threads=2, **inputs):
    """With our kernels for `target`, or in ONNX Runtime if that is None."""
    return Program(model, StoredArrays(model), target, threads).run(**inputs)
