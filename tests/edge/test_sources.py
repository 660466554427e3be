import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import faery
import neuromorphic_drivers
import numpy as np
import pytest

from benchmarks.clips import build_spoken_stream
from edge import Listener, Recognizer, listen
from edge.stream import sources
from edge.stream.sources import udp
from edge.stream.sources.records import RECORD
from tests.edge.streams import WORDS, assert_spans, collect_results, make_speech, select_between
from tests.edge.test_listener import FORMATS
from tests.support import run_cli
from tvta.data.dataset import Clip
from tvta.errors import TvtaError
from tvta.util.log import WarningAggregator

STORED = FORMATS / "v1" / "int8"


@pytest.fixture
def stream(clip_path):
    """One word, and then no event at all."""
    events, ((_, end_us),) = build_spoken_stream([Clip(clip_path, "open")], 0.05, 0)
    return events[events["t"] < end_us].astype(faery.EVENTS_DTYPE)


def test_command_listens_to_file(int8_bundle, stream, tmp_path):
    np.save(tmp_path / "stream.npy", stream)
    line = json.loads(run_cli("listen", int8_bundle, tmp_path / "stream.npy", "--json").stdout)
    assert line.keys() >= {"word", "probability", "start_us", "end_us"} and line["word"] == "open"


def test_udp_skips_malformed_packets_and_stops_on_interrupt(int8_bundle, stream):
    command = [sys.executable, "-m", "tvta_cli", "listen", int8_bundle, "udp://:0", "--json"]
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=restore_sigint, **pipes) as process:
        try:
            process.stderr.readline()
            host, port = process.stderr.readline().strip().removeprefix("Listening on udp://").split(":")
            assert host == "127.0.0.1"
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                for payload in (b"hello", b"\xff" * 26):
                    sender.sendto(payload, (host, int(port)))
            faery.events_stream_from_array(stream, dimensions=(128, 128)).to_udp(
                (host, int(port)), events_per_packet=500
            )
            assert json.loads(process.stdout.readline())["word"] == "open"
        finally:
            process.send_signal(signal.SIGINT)
        errors = process.stderr.read()
    assert process.returncode == 0 and "not valid 13-byte records (2 so far)" in errors and "Traceback" not in errors


def test_full_queue_drops_oldest_packets(monkeypatch):
    monkeypatch.setattr(udp, "QUEUE_BYTES", 3 * (130 + udp.PACKET_OVERHEAD_BYTES))
    queue = udp.PacketQueue(warn := WarningAggregator())
    packets = [udp.Packet(bytes([index]) * 130, ("127.0.0.1", 1), 0) for index in range(10)]
    for packet in packets:
        queue.put_packet(packet, total_kernel_drops=4)
    assert queue.pop_packets(0) == packets[-3:]
    assert queue.pop_packets(0) == []
    assert warn.counts == {"fell behind, and dropped events": 70, "fell behind, and the system dropped packets": 4}


def test_unavailable_udp_address_raises(int8_bundle):
    listener = Listener(Recognizer(int8_bundle))
    with socket.socket(type=socket.SOCK_DGRAM) as other_socket:
        other_socket.bind(("127.0.0.1", 0))
        for source, message in ((f"udp:{other_socket.getsockname()[1]}", "cannot bind"), ("udp://:port", "the form")):
            with pytest.raises(TvtaError, match=message):
                next(listen(listener, source))


def test_camera_overflow_warns_and_disconnection_raises(int8_bundle, stream, monkeypatch, capsys):
    """The camera is a test double."""

    def generate_packets():
        yield None, None
        for overflows, events in zip((None, None, np.arange(3)), (stream[:999], None, stream[999:]), strict=True):
            yield None, SimpleNamespace(polarity_events=events, polarity_events_overflow_indices=overflows)
        raise RuntimeError("no device")

    opened = {}
    monkeypatch.setattr(
        neuromorphic_drivers,
        "open",
        contextmanager(lambda **options: opened.update(options) or (yield generate_packets())),
    )
    words = listen(Listener(Recognizer(int8_bundle)), "camera")
    assert next(words).word == "open"
    with pytest.raises(TvtaError, match=r"camera stopped \(no device\)"):
        next(words)
    assert "dropped events (3 so far)" in capsys.readouterr().err
    assert opened["ring_configuration"].ring_length * opened["ring_configuration"].buffer_length == 128 << 20


@pytest.fixture
def camera(monkeypatch):
    """A fake camera. Each script step is an event array, or a time in seconds during which packets have only frames."""
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(sources, "time", SimpleNamespace(monotonic=lambda: clock.now_s))

    def generate_packets(script):
        for step in script:
            is_wait = isinstance(step, float)
            for _ in range(round(10 * step) if is_wait else 1):
                clock.now_s += 0.1 * is_wait
                yield (
                    None,
                    SimpleNamespace(polarity_events=None if is_wait else step, polarity_events_overflow_indices=None),
                )
        raise KeyboardInterrupt

    def play_script(*script):
        monkeypatch.setattr(neuromorphic_drivers, "open", contextmanager(lambda **_: (yield generate_packets(script))))
        words = []
        with pytest.raises(KeyboardInterrupt):
            words.extend(listen(Listener(Recognizer(STORED)), "camera"))
        return words

    return play_script


@pytest.mark.parametrize("stall_s", [0.5, 1.3])
def test_stall_inside_word_does_not_split_it(camera, stall_s):
    assert_spans(
        camera(select_between(make_speech(), 0, 1750), stall_s, select_between(make_speech(), 1750, 2500)), WORDS[:1]
    )


def test_packets_without_events_end_word_and_warn(camera, capsys):
    assert_spans(camera(select_between(make_speech(), 0, 2000), 9.0), WORDS[:1])
    assert not camera(4.0)
    assert capsys.readouterr().err.count("no events received from camera for 3 s") == 2


def test_second_sender_is_skipped_until_timeout():
    def make_packet(sender, arrival_s):
        return udp.Packet(f"{sender} {arrival_s}".encode(), ("127.0.0.1", sender), arrival_s)

    warn = WarningAggregator()
    selector = udp.SenderSelector(warn)
    assert selector.select_payloads(
        [make_packet(1, 0), make_packet(2, 0.1), make_packet(1, 0.2), make_packet(2, 0.3)], 0.4
    ) == [b"1 0", b"1 0.2"]
    assert selector.select_payloads([make_packet(2, 0.9)], 1.0) == []
    assert selector.select_payloads([], 1.3) == [b"2 0.3", b"2 0.9"]
    assert selector.select_payloads([make_packet(2, 1.4)], 1.4) == [b"2 1.4"]
    assert warn.counts == {"skipped packets from a second sender": 1}


def listen_to_bytes(piped, *options):
    result = subprocess.run(
        [sys.executable, "-m", "tvta_cli", "listen", STORED, "-", *options], input=piped, capture_output=True
    )
    return result.returncode, [json.loads(line) for line in result.stdout.splitlines()], result.stderr.decode()


def test_stdin_skips_invalid_and_truncated_records():
    records = make_speech().astype(RECORD)
    records["on"][5000] = 9
    code, lines, errors = listen_to_bytes(records.tobytes()[:-4])
    assert code == 0 and "invalid records (1 so far)" in errors and "ended 9 bytes into a record" in errors
    assert_spans([SimpleNamespace(**line) for line in lines])


@pytest.mark.parametrize("piped", [b"", b"1000,64,64,1\n" * 500])
def test_stdin_without_records_raises(piped):
    code, lines, errors = listen_to_bytes(piped)
    assert code == 1 and not lines and "must contain 13-byte records" in errors


def test_read_options_apply_to_files_only(tmp_path):
    events, listener = make_speech(), Listener(Recognizer(STORED))
    np.save(tmp_path / "stream.npy", np.stack([events["y"], events["t"] * 1000, events["x"], events["p"]], 1))
    assert_spans(listen(listener, tmp_path / "stream.npy", columns="y,t,x,p", time_unit="ns"))
    with pytest.raises(TvtaError, match="--columns and --stream are for recordings"):
        next(listen(listener, "-", columns="x,y,p,t"))


def test_closed_stdin_gives_one_line():
    result = run_cli("listen", STORED, "-", preexec_fn=partial(os.close, 0))
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "standard input is closed" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("is_broken_pipe", [False, True])
def test_closed_stderr_does_not_stop_listening(is_broken_pipe):
    records = make_speech().astype(RECORD)
    records["on"][5000] = 9  # causes a warning
    read_end, write_end = os.pipe()
    os.close(read_end)
    options = {"stderr": write_end} if is_broken_pipe else {"preexec_fn": partial(os.close, 2)}
    command = [sys.executable, "-m", "tvta_cli", "listen", STORED, "-"]
    result = subprocess.run(command, input=records.tobytes(), stdout=subprocess.PIPE, **options)
    os.close(write_end)
    assert result.returncode == 0
    assert_spans([SimpleNamespace(**json.loads(line)) for line in result.stdout.splitlines()])


@pytest.mark.parametrize("version", ["evt2", "evt3"])
def test_raw_stream_on_stdin_equals_file(tmp_path, version):
    """faery encodes the stream. The declared sensor is not a standard size, so rotation must use the header's."""
    events = select_between(make_speech(), 0, 4000).astype(faery.EVENTS_DTYPE)
    faery.events_stream_from_array(events, dimensions=(130, 132)).to_file(path := tmp_path / "a.raw", version=version)
    expected = [word.as_json() for word in listen(Listener(Recognizer(STORED)), path, rotate=180)]
    code, lines, errors = listen_to_bytes(path.read_bytes(), "--rotate", "180")
    assert code == 0 and "into a record" not in errors
    assert lines == json.loads(json.dumps(expected))
    assert_spans([SimpleNamespace(**line) for line in lines], WORDS[:2])


def test_records_that_start_like_raw_header_are_read(monkeypatch, tmp_path):
    records = select_between(make_speech(), 9, 4000).astype(RECORD)
    records["t"][0] = int.from_bytes(b"% ", "little")
    records.tofile(tmp_path / "records")
    with (tmp_path / "records").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert_spans(listen(Listener(Recognizer(STORED)), "-"), WORDS[:2])


def test_stopped_clock_raises():
    events = select_between(make_speech(), 1500, 2000)
    events["t"] = 0
    with pytest.raises(TvtaError, match="clock"):
        collect_results(Listener(Recognizer(STORED)), *np.array_split(events, 10))
    code, lines, errors = listen_to_bytes(events.astype(RECORD).tobytes())
    assert code == 1 and not lines and "clock" in errors.splitlines()[-1]


def test_stdin_accepts_format_line_before_openeb_header(tmp_path):
    """The bridge in docs/streams.md prints the format, and OpenEB's V4L2 plugin then writes a header without one."""
    events = select_between(make_speech(), 0, 4000).astype(faery.EVENTS_DTYPE)
    stream = faery.events_stream_from_array(events, dimensions=(128, 128))
    stream.to_file(path := tmp_path / "a.raw", version="evt3", zero_t0=False)
    payload = re.sub(rb"\A(% [ -~]*\n)*", b"", path.read_bytes())
    header = b"% format EVT3;height=128;width=128\n% date 2026-01-13 16:09:59\n% plugin_name hal_plugin\n% end\n"
    assert_spans([SimpleNamespace(**line) for line in listen_to_bytes(header + payload)[1]], WORDS[:2])


def test_accented_word_is_saved_under_ascii_locale(tmp_path):
    np.save(tmp_path / "stream.npy", select_between(make_speech(), 0, 4000))
    script = f"""
import edge
recognizer = edge.Recognizer({str(STORED)!r})
recognizer.words = ["caf\\u00e9"] * len(recognizer.words)
list(edge.listen(edge.Listener(recognizer, save="heard"), "stream.npy"))
"""
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert len(list(tmp_path.glob("heard/caf\u00e9/*.npy"))) == 2
