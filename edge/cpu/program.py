"""An executable graph: plans of compiled kernels, or one ONNX Runtime session."""

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from edge.cpu.fp16_emulation import convert_to_fp32
from edge.cpu.kernels.plan import Arena, Plan
from edge.cpu.kernels.targets import Target
from edge.cpu.stages import ONNX_RUNTIME, Stage, build_stages, create_session
from edge.graph import Arrays, GraphEditor, get_dtype, list_layers
from edge.ops.embedding import EMBEDDING
from edge.threads import count_usable_cores
from edge.weights import detach_weights

MIN_PARALLEL_WEIGHTS = 300_000  # in a smaller decoder, synchronizing threads takes longer than the steps

Shape = tuple[int, ...]


class RecordedPlan(NamedTuple):
    """A plan with its input and output buffers."""

    plan: Plan
    inputs: dict[str, NDArray]
    outputs: list[NDArray]


class Program:
    def __init__(
        self,
        stored: ModelProto,
        arrays: Arrays,
        target: Target | None,
        threads: int | None = None,
        reusable: Sequence[Stage] = (),
    ) -> None:
        """`arrays` contains the graph's external weights. If `target` is None, ONNX Runtime runs the whole graph."""
        self._target, self._threads = target, threads
        model = detach_weights(stored)
        data_types = {tensor.data_type for tensor in model.graph.initializer}
        if TensorProto.FLOAT16 in data_types:  # FP16 rounding is negligible next to INT8 rounding
            model = convert_to_fp32(model, keep_rounding=TensorProto.INT8 not in data_types)
        graph, layers = GraphEditor(model, arrays), list_layers(model)
        self._stages = build_stages(graph, target, threads, reusable) if target and layers else []
        self.uses_plans = bool(self._stages)
        self._session = None if self._stages else create_session(model, arrays, threads)
        self.providers = {stage.provider for stage in self._stages} or {ONNX_RUNTIME}

        voxel_inputs = {layer.inputs["x"] for layer in layers if layer.op is EMBEDDING}  # passed as uint8
        weight_count = sum(math.prod(tensor.dims) for tensor in graph.constants.values())
        is_parallel = voxel_inputs or weight_count >= MIN_PARALLEL_WEIGHTS
        self._plan_threads = (threads or count_usable_cores()) if is_parallel else 1
        self._dtypes = {entry.name: get_dtype(entry) for entry in graph.inputs} | dict.fromkeys(voxel_inputs, np.uint8)
        self._dims = {entry.name: [d.dim_value for d in entry.type.tensor_type.shape.dim] for entry in graph.inputs}
        self._outputs = [entry.name for entry in graph.outputs]
        used_names = {name for stage in self._stages for name in stage.inputs} | set(self._outputs)
        self._constants = {name: np.array(graph.get_array(name)) for name in used_names & graph.constants.keys()}
        # A workspace has one user at a time, and contains a recorded plan for each combination of input shapes.
        self._idle_workspaces: list[tuple[Arena, dict[tuple, RecordedPlan]]] = []

    def create_variant(self, model: ModelProto, arrays: Arrays) -> "Program":
        """Return the program of `model`, reusing the unchanged layers. Equal tensor names must mean equal values."""
        return Program(model, arrays, self._target, self._threads, self._stages)

    def run(self, **inputs: NDArray) -> list[NDArray]:
        """Return the graph's outputs. Thread-safe."""
        with self.run_without_copy(**inputs) as outputs:
            return [output.copy("K") for output in outputs]

    @contextmanager
    def run_without_copy(self, **inputs: NDArray) -> Iterator[Sequence[NDArray]]:
        """`run` without copying the outputs, which are valid only inside the `with` block."""
        if self._session:
            yield self._session.run(*(inputs[name] for name in self._session.inputs))
            return
        with self.acquire_plan(**{name: x.shape for name, x in inputs.items()}) as recording:
            for name, x in inputs.items():
                recording.inputs[name][...] = x
            recording.plan.replay()
            yield recording.outputs

    @contextmanager
    def acquire_plan(self, **shapes: Shape) -> Iterator[RecordedPlan]:
        """Yield a plan for inputs of these `shapes`, for exclusive use inside the `with` block."""
        try:
            arena, recordings = self._idle_workspaces.pop()
        except IndexError:
            arena, recordings = Arena(), {}
        try:
            if (key := tuple(shapes.items())) not in recordings:
                recordings[key] = self._record_plan(arena, shapes)
            yield recordings[key]
        finally:
            self._idle_workspaces.append((arena, recordings))

    def _record_plan(self, arena: Arena, shapes: dict[str, Shape]) -> RecordedPlan:
        for name, shape in shapes.items():  # kernels have no bounds checks; a dynamic dimension is 0
            if any(expected not in (0, size) for expected, size in zip(self._dims[name], shape, strict=True)):
                raise ValueError(f"the graph's {name} cannot have the shape {shape}")
        assert self._target
        plan = Plan(self._target, arena, self._plan_threads)
        inputs = {name: plan.allocate_array(shape, self._dtypes[name]) for name, shape in shapes.items()}
        last_reader = {name: index for index, stage in enumerate(self._stages) for name in stage.inputs}
        last_reader |= dict.fromkeys(self._outputs, len(self._stages))
        live = dict(inputs)
        for index, stage in enumerate(self._stages):
            live |= stage.record_steps(plan, ChainMap(live, self._constants))
            live = {name: array for name, array in live.items() if last_reader.get(name, 0) > index}
            plan.free_all_except(live.values())
        return RecordedPlan(plan, inputs, [ChainMap(live, self._constants)[name] for name in self._outputs])
