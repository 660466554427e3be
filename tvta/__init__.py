"""Read lips from an event camera. `import tvta` gives a function for each command.

The package itself contains the method: events, voxels, vocabulary, data sets, the model and its training.
"""

import os
from importlib import import_module

from tvta.util.import_guard import require_own_package

# ONNX Runtime's wheels send usage data to Microsoft unless this is set before they are first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Each is imported when it is first used, so that a device needs no torch. __init__.pyi lists them for type checkers.
_PUBLIC = {
    "Listener": ("edge", "Listener"),
    "Recognizer": ("edge", "Recognizer"),
    "build": ("export.engines.build", "build_engines"),
    "calibrate": ("export.exporter", "calibrate_run"),
    "compare": ("calibration.evaluation.comparison", "compare"),
    "evaluate": ("calibration.evaluation.scoring", "evaluate_directory"),
    "export": ("export.exporter", "export_run"),
    "import_data": ("tvta.data.importing", "import_data"),
    "load_model": ("tvta.run", "load_model"),
    "read_events": ("tvta.io", "read_events"),
    "simulate_events": ("tvta.io.simulation", "simulate_events"),
    "train": ("tvta.training.loop", "train"),
}
__all__ = list(_PUBLIC)

# The top-level packages that each one imports. A user's file must not shadow any of them.
_IMPORTED_PACKAGES = {
    "edge": ["edge"],
    "calibration": ["calibration", "edge"],
    "export": ["export", "calibration", "edge"],
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("tvta")
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tvta' has no attribute '{name}'")
    module, attribute = _PUBLIC[name]
    if (package := module.partition(".")[0]) in _IMPORTED_PACKAGES:
        for needed in _IMPORTED_PACKAGES[package]:
            require_own_package(needed)
    return getattr(import_module(module), attribute)


def __dir__() -> list[str]:
    return sorted({*globals(), *_PUBLIC, "__version__"})
