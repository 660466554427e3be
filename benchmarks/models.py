"""The models of the speed benchmarks: a TVTA bundle and the peers' files for each size."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import quantize_with_nncf, quantize_with_onnx_runtime
from benchmarks.stock import export_stock_model
from export.exporter import export_run
from tvta.config import load_config
from tvta.data.dataset import list_clips, sample_clips
from tvta.run import Run
from tvta.training.loop import train

MEDIUM = [  # not a preset; no kernel was tuned for it
    *("voxels.frames=40", "voxels.bin_us=30000", "model.widths=[48,96,160,256]", "model.blocks_per_stage=2"),
    *("model.gru_hidden=384", "model.gru_layers=2", "model.segment_hidden=384", "model.mamba.expand=2"),
]
SIZES = {"tiny": ("tiny", []), "small": ("small", []), "medium": ("small", MEDIUM), "paper": ("paper", [])}
PEER_CALIBRATION_CLIPS = 16  # they do not affect the time


@dataclass(frozen=True)
class Exports:
    """The files of one size."""

    run: Run
    fp32: Path
    int8: Path
    stock: Path
    static: Path  # the stock export after `quantize_static`
    nncf: Path  # and after `nncf.quantize`, for OpenVINO

    @classmethod
    def build(cls, size: str, directory: Path, data: Path, trained: Path | None = None) -> "Exports":
        """Reuses the files that `directory` already contains. Without a `trained` run, the weights are random."""
        directory, (preset, settings) = directory / size, SIZES[size]
        if not (directory / "run").exists():
            if trained:
                shutil.copytree(trained, directory / "run")
            else:
                train(data, directory / "run", load_config(preset, settings=[*settings, "train.epochs=0"]))
        run = Run.open(directory / "run")
        files = cls(run, *(directory / name for name in ("fp32", "int8", "stock.onnx", "static.onnx", "stock.xml")))
        if not files.fp32.exists():
            export_run(run.directory, files.fp32, "fp32", engine=False)
        if not files.int8.exists():
            export_run(run.directory, files.int8, "int8", data, engine=False)
        if not files.nncf.exists():
            clips, _ = sample_clips(list_clips(data, "train"), PEER_CALIBRATION_CLIPS, seed=0)
            voxels = [clip.compute_voxels(run.record.config.voxels) for clip in clips]
            quantize_with_onnx_runtime(export_stock_model(run.load_model(), files.stock), voxels, files.static)
            quantize_with_nncf(files.stock, voxels, files.nncf)
        return files
