"""The `tvta` ONNX domain, with one file per op. Each layer has a function body in standard ONNX.

Sequences are time-major. docs/bundle.md describes each op's inputs.
"""

from importlib import import_module
from pkgutil import iter_modules

from edge.ops.layer import DOMAIN, IR_VERSION, OPSET, Layer, Op

__all__ = ["DOMAIN", "IR_VERSION", "OPSET", "Layer", "Op"]

for module in iter_modules(__path__):  # each op registers itself
    import_module(f"{__name__}.{module.name}")
