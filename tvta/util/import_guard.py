"""The packages beside `tvta` have generic names, so a user's own `export.py` can shadow them."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from tvta.errors import TvtaError

PACKAGES = ("edge", "export", "calibration")
PACKAGE_ROOT = Path(__file__).parents[2]


def require_own_package(package: str) -> ModuleSpec | None:
    """The spec of TVTA's `package`. Raises `TvtaError` if importing that name would load another file."""
    spec = PathFinder.find_spec(package, [str(PACKAGE_ROOT)])
    if package in sys.modules:
        origin = getattr(sys.modules[package], "__file__", None)
    else:
        origin = getattr(PathFinder.find_spec(package), "origin", None)  # None for a namespace package
    if origin and spec and spec.origin and Path(origin).resolve() != Path(spec.origin).resolve():
        shadow = Path(origin).parent if Path(origin).stem == "__init__" else origin
        raise TvtaError(f"{shadow} hides TVTA's own '{package}' package; rename it, or remove it from sys.path")
    return spec


class _ShadowingFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return require_own_package(name) if name in PACKAGES else None


def guard_imports() -> None:
    """Make later imports report a shadowing module instead of running it. Only for the command line's own process."""
    if _ShadowingFinder not in sys.meta_path:
        sys.meta_path.insert(0, _ShadowingFinder)
