"""A Speck bundle as a network of sinabs, the vendor's library, which the user installs separately."""

from pathlib import Path
from typing import Any

import nir
from torch import nn

from edge.bundle import NIR, Bundle
from tvta.errors import TvtaError


def to_sinabs(bundle: Path | str) -> Any:
    """A `DynapcnnNetwork` of the bundle's encoder, behind the sensor's pooling and crop.

    Call it on counts [steps, 2, 128, 128] to simulate it, or load a kit with its `to` method.
    Raises `TvtaError` if the bundle is damaged, or is not for a chip.
    """
    manifest = Bundle.open(bundle).manifest
    if not manifest.chip_output:
        raise TvtaError(f"{bundle}: its encoder is not for a chip; train one with --preset speck")
    import sinabs
    from sinabs.backend.dynapcnn import DVSLayer, DynapcnnNetwork

    graph, voxels = nir.read(Path(bundle) / NIR), manifest.voxels
    loaded = sinabs.from_nir(graph, batch_size=1)
    layers = [loaded.get_submodule(target) for _, target in graph.edges if target != "output"]
    for neurons in layers[1::2]:  # NIR stores a threshold per neuron, and a core has only one
        neurons.spike_threshold.data = neurons.spike_threshold.max()
        neurons.min_v_mem.data = neurons.min_v_mem.max()

    margin = voxels.margin_px // voxels.cell_px  # the chip crops after it pools
    span = (margin, margin + voxels.side)
    sensor = DVSLayer((voxels.sensor_px,) * 2, pool=(voxels.cell_px,) * 2, crop=(span, span))
    return DynapcnnNetwork(nn.Sequential(sensor, *layers), batch_size=1, dvs_input=True, discretize=True)
