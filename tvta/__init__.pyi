from calibration.evaluation.comparison import compare
from calibration.evaluation.scoring import evaluate_directory as evaluate
from edge import Listener, Recognizer
from export.engines.build import build_engines as build
from export.exporter import calibrate_run as calibrate
from export.exporter import export_run as export
from tvta.data.importing import import_data
from tvta.io import read_events
from tvta.io.simulation import simulate_events
from tvta.run import load_model
from tvta.training.loop import train

__version__: str
__all__ = [
    "Listener",
    "Recognizer",
    "build",
    "calibrate",
    "compare",
    "evaluate",
    "export",
    "import_data",
    "load_model",
    "read_events",
    "simulate_events",
    "train",
]
