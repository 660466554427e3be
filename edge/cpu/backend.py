"""Runs a bundle's encoder and decoder, each as a `Program`."""

import copy
import ctypes
import platform
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from edge.backend import Backend, DecoderOutputs, State, select_frames_to_encode
from edge.bundle import Graphs, Manifest
from edge.cpu.kernels.elementwise import launch_elementwise
from edge.cpu.kernels.plan import Plan
from edge.cpu.kernels.targets import get_host_target
from edge.cpu.program import Program, RecordedPlan
from edge.graph import Arrays
from edge.weights import StoredArrays
from tvta.voxels import Voxels


class CpuBackend(Backend):
    name = "cpu"

    def __init__(
        self,
        manifest: Manifest,
        graphs: Graphs,
        threads: int | None = None,
        directory: Path | None = None,
        kernels: bool | None = None,
    ) -> None:
        """`directory` is the bundle that contains the external weights of `graphs`, if they have any.

        `kernels` selects the compiled kernels (True) or ONNX Runtime (False). The default depends on the `Target`.
        """
        super().__init__(manifest)
        self.threads, target = threads, get_host_target()
        if target and not (target.is_enabled_by_default if kernels is None else kernels):
            target = None
        self._programs = {
            graph.graph.name: Program(graph, StoredArrays(graph, directory), target, threads) for graph in graphs
        }
        if platform.libc_ver()[0] == "glibc":  # release the freed copies of the weights to the system
            ctypes.CDLL(None).malloc_trim(0)
        self._joined_plans: dict[tuple[Plan, Plan], Plan] = {}
        self.detail = " and ".join(sorted(self._programs["encoder"].providers | self._programs["decoder"].providers))
        if manifest.spiking:
            potentials = next(entry for entry in graphs.encoder.graph.input if entry.name == "potentials")
            self._initial_state = np.zeros(potentials.type.tensor_type.shape.dim[0].dim_value, np.float32)

    def encode(self, padded: Voxels) -> NDArray[np.float32]:
        return self.encode_with_state(None, padded)[0]

    def encode_with_state(self, state: State, padded: Voxels) -> tuple[NDArray[np.float32], State]:
        encoder = self._programs["encoder"]
        if not self.manifest.spiking:
            return encoder.run(voxels=padded)[0], None
        spikes, state = encoder.run(counts=padded, potentials=self._initial_state if state is None else state)
        return spikes, state

    def decode(self, features: NDArray[np.float32]) -> DecoderOutputs:
        return self._programs["decoder"].run(features=features)

    def infer(self, voxels: Voxels) -> DecoderOutputs:
        """If both graphs use plans, run them as a single plan."""
        encoder, decoder = self._programs["encoder"], self._programs["decoder"]
        if not (encoder.uses_plans and decoder.uses_plans):
            return super().infer(voxels)
        padded, _ = select_frames_to_encode(voxels, self.manifest.context_frames)
        with encoder.acquire_plan(voxels=padded.shape) as encoding:
            (features,) = encoding.outputs
            with decoder.acquire_plan(features=(len(voxels), *features.shape[1:])) as decoding:
                if (encoding.plan, decoding.plan) not in self._joined_plans:
                    self._joined_plans[encoding.plan, decoding.plan] = _join_plans(encoding, decoding)
                encoding.inputs["voxels"][...] = padded
                self._joined_plans[encoding.plan, decoding.plan].replay()
                return [output.copy() for output in decoding.outputs]

    def with_graph(self, graph: ModelProto, arrays: Arrays) -> "CpuBackend":
        """Return a backend with `graph` as its encoder or decoder. It shares all unchanged layers with this one."""
        other = copy.copy(self)
        name = graph.graph.name
        other._programs = self._programs | {name: self._programs[name].create_variant(graph, arrays)}
        other._joined_plans = {}
        return other


def _join_plans(encoder: RecordedPlan, decoder: RecordedPlan) -> Plan:
    """Concatenate the two plans. The features of the last encoded frame are copied to the empty frames after it."""
    plan = Plan(encoder.plan.target, encoder.plan.arena, encoder.plan.threads)
    (encoded,), features = encoder.outputs, decoder.inputs["features"]
    plan.extend(encoder.plan)
    launch_elementwise(plan, "Identity", encoded, out=features[: len(encoded)])
    launch_elementwise(plan, "Identity", encoded[-1], out=features[len(encoded) :])
    plan.extend(decoder.plan)
    return plan
