import sys
import tracemalloc
import wave
from fractions import Fraction

import av
import numpy as np
import pytest

import tvta
from tests.support import run_cli
from tests.tvta.videos import make_flat_images, make_mouth_images, write_video
from tvta.errors import TvtaError
from tvta.io import read_recording, video
from tvta.io.frames import compute_frame_size, read_frames
from tvta.io.simulation import simulate_videos

LEVELS = [0, 30, 60, 90, 120, 150, 180, 210, 255]


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("full-range.MOV", "libx264", "yuvj420p"),
        ("ten-bit.mp4", "libx264", "yuv420p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.mkv", "ffv1", "yuv444p"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("b-frames.avi", "libx264", "yuv420p"),
        ("a.mpg", "mpeg1video", "yuv420p"),
    ],
)
def test_format_frame_times_and_levels(name, codec, pixel_format, tmp_path):
    frames = list(read_frames(write_video(tmp_path / name, make_flat_images(LEVELS), codec, pixel_format)))
    assert [frame.time_us for frame in frames] == list(range(0, 360_000, 40_000))
    np.testing.assert_allclose([frame.grey.mean() for frame in frames], LEVELS, atol=2)


def test_ten_bit_precision(tmp_path):
    images = make_flat_images(range(30_000, 30_600, 100), dtype=np.uint16)  # steps of 0.39 grey levels
    frames = read_frames(write_video(tmp_path / "a.mkv", images, "ffv1", "yuv420p10le"))
    assert (np.diff([frame.grey[0, 0] for frame in frames]) > 0.2).all()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_frame_rate_with_start_offset(name, tmp_path):
    times_ms = [5000, 5020, 5100, 5133, 5900, 5910]
    frames = read_frames(write_video(tmp_path / name, make_flat_images(LEVELS[:6]), times_ms=times_ms))
    assert [frame.time_us for frame in frames] == [0, 20_000, 100_000, 133_000, 900_000, 910_000]


def test_timestamp_reset_continues_clock(tmp_path):
    path = write_video(tmp_path / "a.mpg", make_flat_images(range(0, 250, 5)), "mpeg1video")
    path.write_bytes(2 * path.read_bytes())
    assert [frame.time_us for frame in read_frames(path)] == list(range(0, 4_000_000, 40_000))


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("hflip", [False, True])
def test_display_matrix_orientation(degrees, hflip, tmp_path):
    image = np.kron(np.arange(0, 240, 20).reshape(3, 4), np.ones((16, 16))).astype(np.uint8)
    path = tmp_path / "a.mp4"
    write_video(path, [image] * 2, configure=lambda stream: stream.set_display_rotation(degrees, hflip=hflip))
    expected = np.rot90(image, degrees // 90)[:, :: -1 if hflip else 1]
    np.testing.assert_allclose(next(read_frames(path)).grey, expected, atol=4)
    assert next(read_frames(path, (96, 24))).grey.shape == ((24, 18) if degrees % 180 else (24, 32))


def test_4k_downscaled(tmp_path):
    path = write_video(tmp_path / "a.avi", make_flat_images([50, 200], (2160, 3840)), "mjpeg", "yuvj420p")
    events = tvta.read_events(path)
    assert (events["x"].max(), events["y"].max()) == (399, 224)


def test_non_square_pixels_rescaled(tmp_path):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_video(tmp_path / "a.mp4", make_flat_images(LEVELS), configure=set_aspect_ratio)
    assert next(read_frames(path)).grey.shape == (48, 128)


@pytest.mark.parametrize(
    ("size", "expected"), [((1080, 1920), (225, 400)), ((640, 480), (346, 260)), ((128, 96), (128, 96))]
)
def test_default_frame_size(size, expected):
    assert compute_frame_size(*size, None) == expected


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_truncated_file_raises_or_salvages(name, tmp_path, capsys):
    images = list(np.random.default_rng(0).integers(0, 255, (50, 48, 64), np.uint8))
    path = write_video(tmp_path / name, images, options={"movflags": "faststart"} if name == "a.mp4" else {})
    complete = tvta.read_events(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(TvtaError, match=f"{name}: truncated"):
        tvta.read_events(path)
    times_us = np.concatenate([chunk.t_us for chunk in read_recording(path, salvage=True)])
    assert 700_000 < times_us[-1] < 1_100_000
    assert np.array_equal(times_us[times_us < 700_000], complete["t"][complete["t"] < 700_000])
    assert "truncated" in capsys.readouterr().err


def test_missing_index_raises(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_mouth_images(0))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(TvtaError, match="truncated before its index"):
        tvta.read_events(path)


@pytest.mark.parametrize("audio_duration_s", [0.1, 2])
@pytest.mark.parametrize(
    ("name", "codec", "audio_codec"),
    [
        ("a.mp4", "libx264", "aac"),
        ("a.webm", "libvpx-vp9", "libopus"),
        ("a.avi", "mpeg4", "mp2"),
        ("a.mpg", "mpeg1video", "mp2"),
    ],
)
def test_audio_duration_does_not_affect_frames(name, codec, audio_codec, audio_duration_s, tmp_path):
    def add_audio(stream):
        audio = stream.container.add_stream(audio_codec, rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, int(48_000 * audio_duration_s)), np.int16), "s16", "mono")
        frame.sample_rate = 48_000
        frame.pts = 0
        stream.container.mux([*audio.encode(frame), *audio.encode(None)])

    path = write_video(tmp_path / name, make_flat_images(range(0, 250, 10)), codec, configure=add_audio)
    assert [frame.time_us for frame in read_frames(path)] == list(range(0, 1_000_000, 40_000))


def test_audio_only_file_raises(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame))
    with pytest.raises(TvtaError, match=r"a\.mkv: contains no video stream"):
        tvta.read_events(tmp_path / "a.mkv")


def test_other_container_raises(tmp_path):
    with wave.open(str(tmp_path / "a.mp4"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    with pytest.raises(TvtaError, match=r"a\.mp4: not a video"):
        tvta.read_events(tmp_path / "a.mp4")


def test_single_frame_raises(tmp_path):
    with pytest.raises(TvtaError, match="at least 2"):
        tvta.read_events(write_video(tmp_path / "a.mp4", make_flat_images([9])))


def test_missing_pyav_names_extra(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", make_flat_images(LEVELS))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(TvtaError, match=r"\[video\]"):
        tvta.read_events(path)


def test_peak_memory_independent_of_length(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "MAX_CACHED_EVENTS", 50_000)
    peaks = []
    for count in (20, 200):
        path = write_video(tmp_path / f"{count}.mp4", make_flat_images([50, 150] * count))
        tracemalloc.start()
        assert sum(map(len, read_recording(path))) > 20_000 * count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_cache_isolated_from_caller_and_invalidated(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_flat_images(LEVELS))
    for _ in range(2):
        for chunk in read_recording(path):
            chunk.x[:] = -1
    assert np.array_equal(tvta.read_events(path), tvta.simulate_events(path))
    write_video(path, make_flat_images([200, 20]))
    assert tvta.read_events(path)["p"].mean() < 0.01


def test_simulate_command_mirrors_directories(tmp_path):
    paths = [write_video(tmp_path / name / "a.mp4", make_mouth_images(seed)) for seed, name in enumerate("xy")]
    options = "--out", tmp_path / "out", "--sensor", "64x48", "--contrast", "0.3", "--seed", "4"
    assert run_cli("data", "simulate", *paths, *options).returncode == 0
    for path in paths:
        actual = tvta.read_events(tmp_path / "out" / path.parent.name / "a.npy")
        assert np.array_equal(actual, tvta.simulate_events(path, (64, 48), contrast=0.3, seed=4))
        assert actual["x"].max() == 47
    with pytest.raises(TvtaError, match="new or empty"):
        simulate_videos(paths, tmp_path / "out")


@pytest.mark.parametrize(("name", "message"), [("a.mov", "would be written to"), ("b.mp4", "not a video")])
def test_simulate_failure_writes_nothing(name, message, tmp_path):
    paths = write_video(tmp_path / "a.mp4", make_flat_images(LEVELS)), tmp_path / name
    paths[1].write_text("text")
    with pytest.raises(TvtaError, match=message):
        simulate_videos(paths, tmp_path / "out")
    assert sorted(tmp_path.iterdir()) == sorted(paths)


@pytest.mark.parametrize("sensor", ["346", "0x10", "5000x10", (1.5, 2), 7])
def test_invalid_sensor_raises(sensor):
    with pytest.raises(TvtaError, match="sensor must be WxH"):
        tvta.simulate_events("a.mp4", sensor)


def test_video_orientation_uses_frame_size(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_mouth_images(0))
    height, width = next(read_frames(path)).grey.shape
    events = tvta.read_events(path)
    options = {"rotate": 90, "flip": "y", "invert_polarity": True}
    expected = [(t, height - 1 - y, width - 1 - x, not p) for t, x, y, p in events.tolist()]
    assert tvta.read_events(path, **options).tolist() == expected
    assert tvta.simulate_events(path, **options).tolist() == expected
    simulate_videos([path], tmp_path / "out", **options)
    assert tvta.read_events(tmp_path / "out" / "a.npy").tolist() == expected
