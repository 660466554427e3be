"""A video's frames, decoded by PyAV: grey, upright, scaled to the sensor, and timed from the first frame."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvta.errors import TruncatedFileError, TvtaError
from tvta.io.dvs import Frame
from tvta.parsing.orientation import SensorSize

DEFAULT_PIXEL_COUNT = 346 * 260  # a DAVIS346's
DEFAULT_FRAME_RATE = 25
MAX_FRAME_INTERVAL_US = 60_000_000
MAX_REORDERING_US = 500_000  # a larger backward step is a reset of the clock
DURATION_TOLERANCE_S = 0.25
DEMUXERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo"  # excludes playlists, which refer to other files and to URLs
DEMUXERS_WITH_DURATION = ("mov", "matroska", "avi")


class _Orientation(NamedTuple):
    """The transform from the stored image to the displayed one. The transposition comes first."""

    transpose: bool = False
    x_step: int = 1
    y_step: int = 1

    def transform_image(self, image: NDArray) -> NDArray:
        return (image.T if self.transpose else image)[:: self.y_step, :: self.x_step]


def read_frames(path: Path, sensor: SensorSize | None = None) -> Iterator[Frame]:
    """The frames of the video at `path`. Raises `TruncatedFileError` after the last intact frame of a damaged file."""
    try:
        import av
    except ImportError as error:
        raise TvtaError("reading video needs PyAV; in TVTA's directory, run: pip install '.[video]'") from error

    options = {"format_whitelist": DEMUXERS}
    try:  # FFmpeg would parse a relative path that contains a colon as a URL
        container = av.open(str(path.absolute()), container_options=options)
    except OSError as error:
        raise TvtaError(f"cannot be read ({error.strerror})") from error
    except av.FFmpegError as error:
        cause = "not a video, or truncated before its index was written"
        raise TvtaError(f"{cause} ({error.strerror}); copy or export it again") from error
    with container:
        streams = [each for each in container.streams.video if not each.disposition & each.disposition.attached_pic]
        if not streams:
            raise TvtaError("contains no video stream; pass a video file, not an audio file")
        if streams[0].codec_context is None:
            raise TvtaError("PyAV has no decoder for its codec; convert it to H.264")
        try:
            yield from _convert_frames(container, streams[0], sensor)
        except av.FFmpegError as error:
            raise TruncatedFileError(f"truncated or damaged ({error.strerror})") from error


def compute_frame_size(width: float, height: float, sensor: SensorSize | None) -> SensorSize:
    """The largest size of this aspect ratio within `sensor`, or by default within `DEFAULT_PIXEL_COUNT` pixels."""
    if sensor:
        scale = min(sensor[0] / width, sensor[1] / height)
    else:
        scale = min(1, math.sqrt(DEFAULT_PIXEL_COUNT / (width * height)))
    return SensorSize(max(1, round(width * scale)), max(1, round(height * scale)))


def _convert_frames(container: Any, stream: Any, sensor: SensorSize | None) -> Iterator[Frame]:
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()  # one for all frames, as it caches the scaler's tables
    frame_count = 0
    for time_us, frame in _assign_times(container, stream):
        if not frame_count:
            orientation = _read_orientation(frame)
            stored_sensor = SensorSize(sensor[1], sensor[0]) if sensor and orientation.transpose else sensor
            display_width = frame.width * float(stream.sample_aspect_ratio or 1)
            width, height = compute_frame_size(display_width, frame.height, stored_sensor)
        # 16 bits keep the precision of 10-bit video, and that which averaging adds.
        scaled = reformatter.reformat(
            frame,
            width,
            height,
            "gray16le",
            interpolation="AREA",
            src_color_range=frame.color_range,
            dst_color_range="JPEG",
        )
        grey = scaled.to_ndarray() * np.float32(255 / 65535)
        frame_count += 1
        yield Frame(time_us, orientation.transform_image(grey))
    if frame_count < 2:
        raise TvtaError(f"contains {frame_count} decodable frames; pass a video of at least 2")


def _read_orientation(frame: Any) -> _Orientation:
    """The display matrix maps (x, y) to (a x + c y, b x + d y). `frame.rotation` would miss a reflection."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transpose = abs(b) > abs(a)
    x_scale, y_scale = (c, b) if transpose else (a, d)
    return _Orientation(transpose, -1 if x_scale < 0 else 1, -1 if y_scale < 0 else 1)


def _assign_times(container: Any, stream: Any) -> Iterator[tuple[int, Any]]:
    """Each frame with its time since the first frame. The times strictly increase."""
    is_program_stream = container.format.name == "mpeg"
    frame_rate = stream.codec_context.framerate if is_program_stream else stream.guessed_rate
    nominal_interval_us = max(1, round(1e6 / (frame_rate or DEFAULT_FRAME_RATE)))
    # An MPEG program stream has a constant rate, and its packets' timestamps may be assigned to an adjacent frame.
    tolerance_us = 1.5 * nominal_interval_us if is_program_stream else 0
    previous_us = -nominal_interval_us
    origin_us = None
    for frame in _decode_frames(container, stream):
        timestamp = frame.dts if container.format.name == "avi" else frame.pts  # AVI stores no presentation times
        time_us = previous_us + nominal_interval_us
        if timestamp is not None:
            stored_us = round(timestamp * stream.time_base * 1_000_000)
            if origin_us is None or stored_us - origin_us < previous_us - MAX_REORDERING_US:
                origin_us = stored_us - time_us
            if abs(stored_us - origin_us - time_us) > tolerance_us:
                time_us = stored_us - origin_us
        if time_us - previous_us > MAX_FRAME_INTERVAL_US:
            raise TruncatedFileError(f"damaged: its timestamps jump by {(time_us - previous_us) / 1e6:.0f} s")
        if time_us > previous_us:
            previous_us = time_us
            yield time_us, frame


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    """FFmpeg ends a truncated file without an error, so the packets are checked against the header's duration."""
    has_duration = container.format.name.partition(",")[0] in DEMUXERS_WITH_DURATION
    end_s = 0.0
    for packet in container.demux():  # of all streams, as the audio may be the longest
        if has_duration and packet.is_corrupt:
            yield from stream.decode(None)
            raise TruncatedFileError("truncated in the middle of a packet")
        if packet.pts is not None:
            end_s = max(end_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            yield from packet.decode()
    expected_s = (container.duration or 0) / 1e6
    if container.format.name == "avi":  # FFmpeg scales this format's duration by the file's size
        expected_s = float(stream.frames * stream.time_base)
    if has_duration and end_s < expected_s - DURATION_TOLERANCE_S:
        raise TruncatedFileError(f"truncated at {end_s:.2f} s of {expected_s:.2f} s")
