"""The whole workflow on synthetic faces: import, train, export, recognize raw recordings, and compare."""

from pathlib import Path

from calibration.evaluation.comparison import Comparison, compare
from edge import Prediction, Recognizer
from export.exporter import export_run
from tvta.config import load_config
from tvta.data.dataset import NEGATIVE_DIRECTORY
from tvta.data.importing import import_data
from tvta.data.synthetic.faces import synthesize_faces
from tvta.data.synthetic.lips import WORDS
from tvta.data.synthetic.writer import SPEAKERS
from tvta.training.loop import train
from tvta.util.log import log_info
from tvta.util.storage import require_empty_directory

MARKER = ".tvta-demo"  # marks a directory in which the demo may run again
RECORDINGS_PER_WORD = 3


def demo(out: Path | str) -> tuple[dict[Path, Prediction], Comparison]:
    """Returns the INT8 bundle's predictions by file, and the comparison with PyTorch.

    The files are raw recordings of unseen speakers: one for each word, and then one without speech.
    """
    out = Path(out)
    if not (out / MARKER).exists():
        require_empty_directory(out)
        out.mkdir(parents=True, exist_ok=True)
        (out / MARKER).touch()
    if (out / "data").exists() and not (out / "takes").exists():  # `out` contains a run on other data
        out /= "faces"
    recordings, data, run, fp32, int8 = (out / name for name in ("takes", "data", "run", "fp32", "int8"))

    log_info(f"1/5 Synthesizing faces into {recordings}")
    if not recordings.exists():
        synthesize_faces(recordings, RECORDINGS_PER_WORD)
    log_info(f"2/5 Importing the recordings into {data}")
    if not data.exists():
        log_info("\n".join(import_data(recordings, data).format_lines()))
    log_info(f"3/5 Training the tiny preset into {run}")
    train(data, run, load_config("tiny"))
    log_info(f"4/5 Exporting to {fp32} and {int8}")
    export_run(run, fp32, "fp32")
    export_run(run, int8, "int8", data)
    log_info("5/5 Recognizing raw recordings of unseen speakers")
    recognizer, speakers = Recognizer(int8), SPEAKERS["test"]
    samples = [
        recordings / "test" / word / f"speaker{speakers[index % len(speakers)]}" / "0.npy"
        for index, word in enumerate([*WORDS, NEGATIVE_DIRECTORY])
    ]
    return {path: recognizer.predict_file(path) for path in samples}, compare(run, [fp32, int8], data)
