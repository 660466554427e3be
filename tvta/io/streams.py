"""Selection of one stream in a file: an HDF5 table or group, a bag's topic, or an AEDAT4 track."""

from collections.abc import Collection

from tvta.errors import TvtaError


def choose_stream(names: Collection[str], requested: str | None) -> str:
    """`requested` is a full name, or a path component that only one of `names` contains, such as `left`."""
    listed = ", ".join(names)
    if requested is None:
        if len(names) > 1:
            raise TvtaError(f"contains several streams of events ({listed}); choose one with --stream")
        return next(iter(names))
    component = requested.strip("/")
    matches = [name for name in names if name.strip("/") == component]
    matches = matches or [name for name in names if f"/{component}/" in f"/{name}/"]
    if len(matches) != 1:
        raise TvtaError(f"--stream '{requested}' must match exactly one of its streams of events ({listed})")
    return matches[0]
