"""Verify a Speck bundle against sinabs, the vendor's library: its NIR reader, its mapper and its discretized network.

python -m benchmarks.speck_sinabs BUNDLE DATA [--split test] [--every 1]

It prints JSON. Run it in a separate process, because it replaces `samna`, the vendor's driver, with mocks.
That package downloads its own code when it is imported, and nothing here calls it.
"""

import argparse
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
from msgspec.structs import replace

from calibration.evaluation.chip import Chip, extract_word_events
from edge import Recognizer
from edge.bundle import NIR
from export.speck import to_sinabs
from tvta.data.dataset import SPLITS, Split, list_clips
from tvta.voxels import voxelize

DRIVER_MODULES = ("samna", "samnagui", "samna.speck2e.configuration", "samna.speck2f.configuration")


@torch.no_grad()
def main(bundle: Path, data: Path, split: Split, every: int) -> None:
    sys.modules.update({name: MagicMock() for name in DRIVER_MODULES})
    from sinabs.backend.dynapcnn.chips.speck2f import Speck2FConfigBuilder

    network, backend = to_sinabs(bundle), Recognizer(bundle, "cpu").backend
    config, layers = backend.voxel_config, list(network.dynapcnn_layers.values())
    cores = Speck2FConfigBuilder.map_layers_to_cores(network.dynapcnn_layers)
    # This is what sinabs would write to each core.
    loaded = [Speck2FConfigBuilder.get_dynapcnn_layer_config_dict(layer, {}, []) for layer in layers]
    expected_layers = Chip.from_nir(bundle / NIR, config).layers

    whole_sensor = replace(config, crop_px=config.sensor_px, cell_px=1)  # so that sinabs does the pooling and the crop
    clips, spikes, differing = list_clips(data, split)[::every], 0, 0
    for clip in clips:
        for layer in layers:
            layer.spk.reset_states()
        actual = network(torch.from_numpy(voxelize(extract_word_events(clip, config), whole_sensor)).float())
        expected = backend.encode_clip(clip.compute_voxels(config))[:, 0]  # [T, locations, channels]
        spikes += int(expected.sum())
        differing += int(np.abs(actual.flatten(2).mT.numpy() - expected).sum())

    result = {
        "cores": list(cores.values()),
        "memory": [[int(layer.memory_summary()[kind]) for kind in ("kernel", "neuron")] for layer in layers],
        "same_weights": all(
            np.array_equal(np.swapaxes(core["weights"], 2, 3), layer.weight)  # the chip has x before y
            and (core["threshold_low"], core["threshold_high"]) == (-layer.threshold, layer.threshold)
            and not (core["leak_enable"] or core["return_to_zero"])
            for core, layer in zip(loaded, expected_layers, strict=True)
        ),
        "clips": len(clips),
        "spikes": spikes,
        "differing_spikes": differing,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("bundle", "data"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--every", type=int, default=1, help="take every n-th clip")
    main(**vars(parser.parse_args()))
