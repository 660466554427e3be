"""Which files in a bundle's directory an export may replace."""

from pathlib import Path

from edge.bundle import ENGINES, FILES, NIR
from edge.gpu.engine_files import list_engine_files
from tvta.util.staging import remove_stale_staging_directories
from tvta.util.storage import BUNDLE_RECORD, require_empty_directory


def require_bundle_or_empty(out: Path) -> None:
    """Raise `TvtaError` unless `out` is missing, is empty, or contains only a bundle."""
    remove_stale_staging_directories(out.resolve().parent)  # this restores a bundle that a killed export had moved
    remove_stale_staging_directories(out / ENGINES)
    names = [path.name for path in list_bundle_files(out) if path.parent == out]
    require_empty_directory(out, replaceable=[*names, ENGINES] if names else ())


def list_bundle_files(out: Path) -> list[Path]:
    """The files that earlier exports and builds wrote in `out`."""
    if not ((out / BUNDLE_RECORD).is_file() and any((out / name).is_file() for name in FILES)):
        return []
    names = [BUNDLE_RECORD, *FILES]
    if NIR.encode() in (out / BUNDLE_RECORD).read_bytes():  # the manifest may be too damaged to parse
        names.append(NIR)
    engines = [path for directory in (out / ENGINES).glob("*") for path in list_engine_files(directory)]
    return [*(out / name for name in names), *engines]
