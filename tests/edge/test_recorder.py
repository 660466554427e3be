import os
import re
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from benchmarks.clips import merge_events, split_into_packets
from edge.stream import recorder, sources
from edge.stream.recorder import record_takes
from edge.stream.saving import save_utterance
from edge.stream.sources.records import RECORD
from tests.edge.streams import (
    DAVIS,
    END,
    WORDS,
    make_face_stream,
    make_head_outline,
    make_lips,
    make_noise,
    make_speech,
    select_between,
)
from tvta import import_data
from tvta.errors import TvtaError
from tvta.events import as_events

NAMES = ["stop", "lights on", "go"]


def parse_prompts(errors):
    return re.findall(r"Say: (.*)", errors)


def list_recordings(out):
    """The index in `WORDS` and the label of each recording, in spoken order."""
    recordings = []
    for path in out.rglob("*.npy"):
        start_ms, end_ms = np.load(path)["t"][[0, -1]] / 1000
        (index,) = [index for index, ms in enumerate(WORDS) if start_ms < ms[0] - 150 and end_ms > ms[1] + 150]
        recordings.append((index, path.parent.parent.name))
    return sorted(recordings)


@pytest.fixture
def write_recording(tmp_path):
    def write_events(events):
        np.save(tmp_path / "replay.npy", events)
        return tmp_path / "replay.npy"

    return write_events


@pytest.fixture
def fake_camera(monkeypatch):
    """A fake camera that performs each of `actions` index its time in ms. Enter goes through a real pipe."""
    keys, keyboard = os.pipe()
    monkeypatch.setattr(recorder, "FINAL_REDO_TIMEOUT_S", 0)

    def install_camera(actions):
        def read_packets(*_):
            for packet in split_into_packets(make_speech(), 100_000):
                if (action := actions.get(packet["t"][0] // 100_000 * 100)) == "enter":
                    os.write(keyboard, b"\n")
                elif action:
                    raise action
                yield packet

        monkeypatch.setattr(sources, "read_camera_packets", read_packets)
        return "camera"

    with os.fdopen(keys) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield install_camera
    os.close(keyboard)


def test_prompts_follow_shuffled_rounds_and_recordings_import(write_recording, tmp_path, capsys):
    stream = merge_events(make_noise((0, END), 0.05, DAVIS), *(make_lips(ms, (170, 190), 40) for ms in WORDS))
    out = tmp_path / "takes"
    assert record_takes(write_recording(stream), NAMES, 2, "ada", out) == 6
    prompts = parse_prompts(capsys.readouterr().err)
    assert sorted(prompts[:3]) == sorted(prompts[3:]) == sorted(NAMES) and prompts[:3] != prompts[3:]
    assert list_recordings(out) == list(enumerate(prompts))
    assert sorted(path.name for path in (out / "go" / "ada").iterdir()) == ["0.npy", "1.npy"]
    recording = np.load(out / prompts[0] / "ada" / "0.npy")
    assert (
        recording.tolist() == stream[(stream["t"] >= recording["t"][0]) & (stream["t"] <= recording["t"][-1])].tolist()
    )
    import_data(out, tmp_path / "data")
    assert len(list(tmp_path.glob("data/*/*/**/*.npy"))) == 6


def test_session_resumes_with_new_events(write_recording, tmp_path, capsys):
    out = tmp_path / "takes"
    assert record_takes(write_recording(select_between(make_speech(), 0, 6400)), NAMES, 2, "ada", out) == 4
    before, errors = {path: path.read_bytes() for path in out.rglob("*.npy")}, capsys.readouterr().err
    assert "2 takes are still to record" in errors
    assert record_takes(write_recording(select_between(make_speech(), 6000, END)), NAMES, 2, "ada", out) == 6
    prompts = parse_prompts(capsys.readouterr().err)
    assert prompts[0] == parse_prompts(errors)[-1] and list_recordings(out) == list(
        enumerate(parse_prompts(errors)[:4] + prompts)
    )
    assert all(path.read_bytes() == content for path, content in before.items())
    assert record_takes("no such file", NAMES, 2, "ada", out) == 6


def test_interrupt_or_source_error_preserves_recordings(fake_camera, tmp_path):
    assert record_takes(fake_camera({4300: KeyboardInterrupt}), NAMES, 2, "ada", tmp_path) == 2
    with pytest.raises(TvtaError, match="camera: unplugged"):
        record_takes(fake_camera({3700: TvtaError("unplugged")}), NAMES, 2, "bob", tmp_path)
    assert len(list(tmp_path.glob("*/bob/*.npy"))) == 2 and not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(("at_ms", "expected"), [(3800, [0, 2, 3]), (4300, [0, 3, 4])], ids=["in a pause", "in a word"])
def test_enter_discards_last_recording(fake_camera, tmp_path, capsys, at_ms, expected):
    assert record_takes(fake_camera({500: "enter", at_ms: "enter"}), NAMES, 1, "ada", tmp_path) == 3
    first, second, third, *again = parse_prompts(capsys.readouterr().err)
    assert again == [second, third] and list_recordings(tmp_path) == list(
        zip(expected, [first, second, third], strict=True)
    )


@pytest.mark.parametrize("name", ["..", "../up", "/root", "a\\b", ".hidden", " ", "nul\0", "x" * 300])
def test_invalid_name_raises(name, tmp_path):
    for words, speaker in ((["go", name], "ada"), (["go"], name)):
        with pytest.raises(TvtaError, match="not a valid directory name"):
            record_takes("unread.npy", words, 1, speaker, tmp_path / "takes")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("words", "takes"), [([], 1), (["go"], 0), (["go", "Go"], 1)])
def test_empty_or_duplicate_word_list_raises(words, takes, tmp_path):
    with pytest.raises(TvtaError, match="--words"):
        record_takes("unread.npy", words, takes, "ada", tmp_path)


def test_command_records_from_stdin(tmp_path):
    command = ["data", "record", "-", "--words", "a,b", "--takes", "4", "--speaker", "ada", "--out", tmp_path]
    events = make_speech().astype(RECORD).tobytes()
    result = subprocess.run([sys.executable, "-m", "tvta_cli", *command], input=events, capture_output=True)
    assert result.stdout.decode() == f"8 recordings in {tmp_path}\n"
    assert list_recordings(tmp_path) == list(enumerate(parse_prompts(result.stderr.decode())))


@pytest.mark.parametrize("options", [{}, {"rotate": 180, "roi": (0, 0, 128, 128)}])
def test_replaying_recorded_file_raises_without_saving(write_recording, tmp_path, options):
    out = tmp_path / "takes"
    assert record_takes(write_recording(select_between(make_speech(), 0, 6400)), NAMES, 3, "ada", out) == 4
    before = list_recordings(out)
    with pytest.raises(TvtaError, match=r"replay\.npy: already recorded, as .*0\.npy"):
        record_takes(write_recording(make_speech()), NAMES, 3, "ada", out, **options)
    assert list_recordings(out) == before


def test_different_file_with_same_word_times_is_recorded(write_recording, tmp_path):
    assert record_takes(write_recording(make_speech()), ["go"], 16, "ada", tmp_path / "takes") == 8
    other = merge_events(make_noise((0, END), 0.05), *(make_lips(ms, per_ms=12) for ms in WORDS))
    assert record_takes(write_recording(other), ["go"], 16, "ada", tmp_path / "takes") == 16


def test_nod_is_saved_only_at_negative_prompt(write_recording, tmp_path):
    path = write_recording(make_face_stream())
    assert record_takes(path, ["go"], 3, "ada", tmp_path / "words") == 2
    assert record_takes(path, ["_none"], 3, "ada", tmp_path / "negatives") == 3


def test_nod_is_saved_before_any_mouth_is_detected(write_recording, tmp_path):
    stream = merge_events(make_noise((0, 4000), 0.1, DAVIS), *(make_head_outline(ms, 9000) for ms in WORDS[:2]))
    assert record_takes(write_recording(stream), ["_none"], 2, "ada", tmp_path / "takes") == 2
    assert list_recordings(tmp_path / "takes") == [(0, "_none"), (1, "_none")]


def test_concurrent_writers_never_overwrite(tmp_path):
    utterances = [as_events(make_lips((start, start + 200))) for start in range(0, 8000, 200)]
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda events: save_utterance(tmp_path, count(), events), utterances))
    assert sorted(tmp_path.iterdir()) == sorted(paths)
    assert [np.load(path)["t"].tolist() for path in paths] == [events.t_us.tolist() for events in utterances]


def test_failed_write_names_cause_and_leaves_no_file(write_recording, tmp_path):
    """The file size limit makes writes fail as a full disk does."""
    path, limits = write_recording(make_speech()), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert record_takes(path, ["go"], 1, "bob", tmp_path / "first") == 1  # fills the kernel cache
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: .*takes/go/ada"):
            record_takes(path, ["go"], 1, "ada", tmp_path / "takes")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / "takes/go/ada").iterdir())


@pytest.mark.parametrize("is_live", [False, True])
def test_recordings_are_saved_oriented(write_recording, fake_camera, tmp_path, is_live):
    stream = make_speech()
    source = fake_camera({}) if is_live else write_recording(stream)
    record_takes(source, ["go"], 1, "ada", tmp_path / "takes", flip="y", invert_polarity=True)
    saved = np.load(tmp_path / "takes/go/ada/0.npy")
    original = stream[(stream["t"] >= saved["t"][0]) & (stream["t"] <= saved["t"][-1])]
    assert saved.tolist() == [(t, x, 127 - y, not p) for t, x, y, p in original.tolist()]
