"""Every command and its function at the `tiny` preset, on one input and on one ten times its size.

python -m benchmarks.commands
"""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.clips import build_spoken_stream
from calibration.evaluation.comparison import compare
from calibration.evaluation.scoring import evaluate_directory
from calibration.operations import count_operations
from edge import Listener, Recognizer, listen
from edge.bench import bench, generate_random_clip
from edge.picture import show
from export.engines.build import build_engines
from export.exporter import calibrate_run, export_run
from export.portable import write_onnx
from tvta.config import load_config
from tvta.data.dataset import list_clips
from tvta.data.importing import import_data
from tvta.data.synthetic.faces import synthesize_faces
from tvta.settings.voxels import PAPER_VOXELS
from tvta.survey import check_data
from tvta.synth import synthesize
from tvta.training.loop import train
from tvta.util.log import suppress_output


def create_jobs(scale: int) -> dict[str, Callable[[], object]]:
    two_epochs = load_config("tiny", settings=["train.epochs=2"])
    return {
        f"data synth data --takes {scale}": partial(synthesize, "data", takes=scale),
        f"data synth takes --faces --takes {scale}": partial(synthesize_faces, "takes", takes=scale),
        "data import takes --out imported": partial(import_data, "takes", "imported"),
        "data check data": partial(check_data, "data"),
        "train data --out run --preset tiny --epochs 2": partial(train, "data", "run", two_epochs),
        "calibrate run --data data": partial(calibrate_run, "run", "data"),
        "export run --out bundle --data data --max-drop 5": partial(export_run, "run", "bundle", None, "data", 5),
        "onnx bundle --out model.onnx": partial(write_onnx, "bundle", "model.onnx"),
        "onnx bundle --from events --out events.onnx": partial(write_onnx, "bundle", "events.onnx", "events"),
        "build bundle": partial(build_engines, "bundle"),
        "eval bundle --data data": partial(evaluate_directory, "bundle", "data"),
        "compare run bundle --data data": partial(compare, "run", ["bundle"], "data"),
        "ops run --data data": partial(count_operations, "run", "data"),
        "run bundle clip.npy": lambda: Recognizer("bundle").predict_file("clip.npy"),
        "run bundle clip.csv": lambda: Recognizer("bundle").predict_file("clip.csv"),
        "listen bundle stream.npy": lambda: list(listen(Listener(Recognizer("bundle")), "stream.npy")),
        "show stream.npy --out picture.png": partial(show, "stream.npy", "picture.png"),
        f"bench bundle --rate {100_000 * scale}": partial(bench, "bundle", rate_hz=100_000 * scale),
    }


def write_recordings(scale: int) -> None:
    clip = generate_random_clip(1.2, 100_000 * scale, PAPER_VOXELS)
    np.save("clip.npy", clip)
    np.savetxt("clip.csv", clip, "%d", ",", header="t,x,y,p", comments="")
    np.save("stream.npy", build_spoken_stream(list_clips(Path("data"), "test"), 0.1, 5)[0])


def time_jobs(scale: int, as_commands: bool) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory() as directory, chdir(directory), suppress_output(True):
        for command, function in create_jobs(scale).items():
            started = time.perf_counter()
            if as_commands:
                subprocess.run([sys.executable, "-m", "tvta_cli", *command.split()], check=True, capture_output=True)
            else:
                function()
            seconds.append(time.perf_counter() - started)
            if "synth data" in command:
                write_recordings(scale)
    return seconds


if __name__ == "__main__":
    time_jobs(1, as_commands=False)  # so that no function pays for an import
    columns = [time_jobs(scale, as_commands) for as_commands in (True, False) for scale in (1, 10)]
    print("| Seconds | Command, small | Ten times | Function, small | Ten times |\n|---|--:|--:|--:|--:|")
    for command, *seconds in zip(create_jobs(1), *columns, strict=True):
        print(f"| `{re.sub(' --(?!faces|from).*', '', command)}` | {' | '.join(f'{each:.2f}' for each in seconds)} |")
