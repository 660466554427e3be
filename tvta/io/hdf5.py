"""HDF5 files, and the compression filters that they may need."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tvta.errors import TvtaError
from tvta.events import Events, ReadOptions
from tvta.io.arrays import read_archive

PROPHESEE_ECF = 0x8ECF


def read_hdf5(path: Path, options: ReadOptions) -> Iterator[Events]:
    import h5py

    missing: set[int] = set()
    try:
        with h5py.File(path) as file:
            arrays: dict[str, Any] = {}
            file.visititems(lambda name, item: arrays.update({name: item} if isinstance(item, h5py.Dataset) else {}))
            if _find_missing_filters(arrays.values()):
                with suppress(ImportError):
                    import hdf5plugin  # noqa: F401 (registers Blosc, zstd, LZ4 and others)
            missing = _find_missing_filters(arrays.values())
            yield from read_archive(arrays, options)
    except (OSError, KeyError, RuntimeError) as error:  # h5py raises the last two for damaged metadata
        if PROPHESEE_ECF in missing:
            fix = "convert it with `metavision_file_to_dat -i FILE`, or set HDF5_PLUGIN_PATH to Metavision's plugin"
            raise TvtaError(f"compressed with Prophesee's ECF filter; {fix}") from error
        if missing:
            fix = "for Blosc, zstd and LZ4, in TVTA's directory, run: pip install '.[hdf5]'"
            raise TvtaError(f"compressed with HDF5 filter {min(missing)}, which is not installed; {fix}") from error
        raise TvtaError(f"not a readable HDF5 file ({error})") from error


def _find_missing_filters(datasets: Iterable[Any]) -> set[int]:
    import h5py

    pipelines = [dataset.id.get_create_plist() for dataset in datasets]
    used = {pipeline.get_filter(index)[0] for pipeline in pipelines for index in range(pipeline.get_nfilters())}
    return {code for code in used if not h5py.h5z.filter_avail(code)}
