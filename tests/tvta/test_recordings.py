from pathlib import Path

import faery
import h5py
import numpy as np
import pytest

import tvta.io.arrays
import tvta.io.tables
from edge import Recognizer
from tests.support import make_event_array
from tests.test_docs import list_code_blocks
from tvta.errors import TvtaError
from tvta.io import read_events

BUNDLE = Path(__file__).parents[1] / "formats" / "v1" / "int8"
ROWS = [(0, 20, 107, False), (19_999, 107, 20, True), (1_000_000, 64, 65, True), (1_000_001, 30, 31, False)]


def read_rows(path, **options):
    return read_events(path, **options).tolist()


def write_with_faery(path, events, **options):
    faery.events_stream_from_array(events.astype(faery.EVENTS_DTYPE), dimensions=(640, 480)).to_file(path, **options)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def to_matrix(events):
    return np.column_stack([events[name] for name in "txyp"])


WRITERS = {
    "clip.aedat4": write_with_faery,
    "clip.es": write_with_faery,
    "clip.dat": write_with_faery,
    "evt2.raw": lambda path, events: write_with_faery(path, events, version="evt2"),
    "evt3.RAW": lambda path, events: write_with_faery(path, events, version="evt3", file_type="evt"),
    "faery.csv": write_with_faery,
    "clip.npy": np.save,
    "fields.npz": lambda path, events: np.savez_compressed(path, size=[640, 480], **{n: events[n] for n in "txyp"}),
    "records.npz": np.savez,
    "columns.npz": lambda path, events: np.savez(path, np.asfortranarray(to_matrix(events))),
    "records.h5": lambda path, events: write_hdf5(path, {"CD/events": events}),
    "group.hdf5": lambda path, events: write_hdf5(
        path, {"e/ts": events["t"] / 1e6, "e/xs": events["x"], "e/ys": events["y"], "e/ps": events["p"] > 0, "n": 3}
    ),
    "numpy.txt": lambda path, events: np.savetxt(path, to_matrix(events) / [1e6, 1, 1, 1]),
}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(tvta.io.arrays, "CHUNK_EVENTS", 1000)
    monkeypatch.setattr(tvta.io.tables, "CHUNK_LINES", 1000)


@pytest.fixture
def offset_events(clip_path):
    events = np.load(clip_path)
    return make_event_array(events["t"], events["x"].astype(int) + 300, events["y"].astype(int) + 200, events["p"])


@pytest.mark.parametrize("name", WRITERS)
def test_formats_give_same_events_and_logits(name, clip_path, offset_events, tmp_path, small_chunks):
    WRITERS[name](tmp_path / name, offset_events)
    # faery starts an Event Stream file at its first event.
    origin_us = offset_events["t"][0] if name == "clip.es" else 0
    np.testing.assert_array_equal(
        to_matrix(read_events(tmp_path / name)), to_matrix(offset_events) - [origin_us, 0, 0, 0]
    )
    recognizer = Recognizer(BUNDLE)
    prediction = recognizer.predict_file(tmp_path / name, (300, 200, 128, 128))
    np.testing.assert_array_equal(prediction.logits, recognizer.predict(np.load(clip_path)).logits)
    assert prediction.events == len(offset_events)


@pytest.mark.parametrize(
    "name", ["clip.aedat4", "clip.dat", "evt2.raw", "evt3.RAW", "clip.npy", "records.npz", "records.h5"]
)
def test_truncated_file_raises(name, offset_events, tmp_path):
    WRITERS[name](path := tmp_path / name, offset_events)
    path.write_bytes(path.read_bytes()[:-10_001])
    with pytest.raises(TvtaError, match=r"truncated|not a (complete|readable)"):
        read_rows(path)


@pytest.mark.parametrize("name", [*WRITERS, "clip.mp4"])
@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n" + bytes(range(256))], ids=["empty", "foreign"])
def test_wrong_file_type_raises(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TvtaError):
        read_rows(tmp_path / name)


def test_long_recording_raises_early(tmp_path):
    events = make_event_array(np.arange(0, 600_000_000, 1000), 64, 64, 1)
    events["p"][-1] = 9  # never reached
    np.save(tmp_path / "long.npy", events)
    with pytest.raises(TvtaError, match="tvta listen"):
        Recognizer(BUNDLE).predict_file(tmp_path / "long.npy")


def format_rows(line, rows=ROWS):
    return "".join(
        line.format(t=t, x=x, y=y, p=int(p), s=t / 1e6, ms=t / 1e3, b=str(p).upper(), i=i)
        for i, (t, x, y, p) in enumerate(rows)
    )


@pytest.mark.parametrize(
    "text",
    [
        format_rows("{t},{x},{y},{p}\n"),
        "\ufeffT;X;Y;Polarity\r\n" + format_rows("{t};{x};{y};{p}\r\n"),
        "Speaker 3, take 2, café\n\nt\tx\ty\tp\n" + format_rows("{t}\t{x}\t{y}\t{b}\n\n"),
        "346 260\n" + format_rows("  {s:.6f}   {x} {y} {p} \r"),
        "# timestamp x y pol\n" + format_rows("{t} {x} {y} {p}\n"),
        ",p,y,x,ts,note\n" + format_rows("{i},{p},{y},{x},{t},fine\n"),
        '"t", "x", "y", "on"\n' + format_rows('"{t}", "{x}", "{y}", "{p}"\n') + ",,,\n",
        "sep=;\nt;x;y;p;;\n" + format_rows("{s:.6f};{x};{y};{p};;\n;;;;;\n").replace(".", ","),
        format_rows("{t}|{x}|{y}|{p}|\n").rstrip(),
        format_rows("{x},{y},{p},{t}\n"),
        "%geometry:640,480\n" + format_rows("{x},{y},{p},{t}\n"),
        "time,row,col,polarity\n" + format_rows("{t},{y},{x},{p}\n"),
        "t,y_px,x_px,p\n" + format_rows("{t},{y},{x},{p}\n"),
        "t,y@480,x@640,on\n" + format_rows("{t},{y},{x},{p}\n"),
        "row,time_ms,t,x,y,p\n" + format_rows("{i},0,{t},{x},{y},{p}\n"),
        "time_ms,x,y,p\n" + format_rows("{ms:.3f},{x},{y},{p}\n"),
        "timestamp_ns,x,y,p\n" + format_rows("{t}000,{x},{y},{p}\n"),
        "t [s] y [px] x [px] p\n" + format_rows("{s} {y} {x} {p}\n"),
        "t,y,x,p\nms,px,px,-\n" + format_rows("{ms},{y},{x},{p}\n"),
        "# t, y, x, p\n# 4 events\n" + format_rows("{t} {y} {x} {p}\n"),
        "# Columns: t y x p\n" + format_rows("{t} {y} {x} {p}\n"),
        "Columns: t y x p\n" + format_rows("{t} {y} {x} {p}\n"),
        "0,1,2,3\n" + format_rows("{t},{x},{y},{p}\n"),
        "Events from the camera\n" + "# a setting\n" * 300 + format_rows("{t} {x} {y} {p}\n"),
        "Events from the camera\n" + format_rows("{t} {x} {y} {p}\n"),
        "Speaker 3 take 2\n" + format_rows("{t} {x} {y} {p}\n"),
        "#!events.txt\n# Rows are time (float s), x, y, polarity (0=off, 1=on) on a 346 x 260 sensor\n# 1 2 3 4\n"
        + format_rows("{s} {x} {y} {p}\n"),
        "# Each row has time (ms), y, x, polarity (0=off, 1=on), signal/noise (1/0)\n"
        + format_rows("{ms} {y} {x} {p} 1\n"),
        "# Each row is one event\n# Each row has t y x p\n" + format_rows("{t} {y} {x} {p}\n"),
        "# The order is time, row, column and polarity\n" + format_rows("{t} {y} {x} {p}\n"),
        "t,x,y,p\n-,-,-,-\n" + format_rows("{t},{x},{y},{p}\n"),
        "Recorded 2026 01 02\n" + format_rows("{t} {x} {y} {p}\n"),
        "name,t,x,y,p\n" + format_rows("take {i},{t},{x},{y},{p}\n"),
    ],
)
def test_table_variants_equivalent(text, tmp_path):
    (tmp_path / "events.csv").write_bytes(text.encode())
    assert read_rows(tmp_path / "events.csv") == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,x,y,p\n1,2,3,1\n2,2,,1\n", "line 3 is not one number each"),
        ("t,x,y,p\n1,2,3,1\n2,2", "line 3"),
        ("0,20,?,1\n9000,2,3,1\n", "line 1"),
        ("t,x,x,y,p\n1,2,3,4,1\n", "t, x, x, y, p do not give"),
        ("t,x,y\n1,2,3\n", "no row that has a number each"),
        ("n/a,20,1,0\n2,3,1,9000\n", "line 1 is not"),
        ("NaN 20 1 0\n2 3 1 9000\n", "--columns"),
        ("t,x,y,p\n1.79800E+15,2,3,1\n", "line 2: .* lost its last digits"),
        ("t,x,y,p\n", "no events"),
        ("type,sec,ms,us,x,y\nnan,0,1,2,3,4\n", "polarity takes"),
        ("t,x,y,p\n#N/A,2,3,1\n2,2,3,1\n", "line 2 is not one number each"),
        ("t;x;y;p\n21;2;3;1\n23.390;2;3;1\n", "23.390 may be a fraction"),
        ('t,x,y,p\n21,2,3,1\n"23,390",2,3,1\n', "23,390 may be a fraction"),
        ("t,x,y,p\n1,2,3,1".encode("utf-16").decode("latin-1"), "not UTF-8"),
    ],
)
def test_invalid_table_error_names_cause(text, message, tmp_path):
    (tmp_path / "events.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(TvtaError, match=message):
        read_rows(tmp_path / "events.csv")


@pytest.mark.parametrize(
    "preamble",
    [
        "Zeit,Zeile,Spalte,Vorzeichen\n",
        "t,v,u,p\n",
        "t,1,2,p\n",
        "# time line sample sign\n",
        "# a,b,c,d\n",
        "when,v,u,sign\nus,px,px,-\n",
        "# first: the time\n# second: y\n# third: x\n",
    ],
)
def test_unknown_header_requires_columns_option(preamble, tmp_path):
    (path := tmp_path / "events.csv").write_text(preamble + format_rows("{t},{y},{x},{p}\n"))
    with pytest.raises(TvtaError, match="--columns"):
        read_rows(path)
    assert read_rows(path, columns="t,y,x,p") == ROWS


def test_options_resolve_extra_columns_and_decimals(tmp_path):
    (path := tmp_path / "events.tsv").write_text(format_rows("{i}\t{x}\t{y}\t{p}\t{ms:.3f}\n", ROWS[1:2]))
    with pytest.raises(TvtaError, match="--time-unit"):
        read_rows(path, columns="_,x,y,p,t")
    with pytest.raises(TvtaError, match=r"5 columns .*--columns"):
        read_rows(path, time_unit="ms")
    assert read_rows(path, columns="_,x,y,p,t", time_unit="ms") == ROWS[1:2]


def test_integer_seconds_chunk_keeps_unit(tmp_path, monkeypatch):
    monkeypatch.setattr(tvta.io.tables, "CHUNK_LINES", 2)
    (tmp_path / "events.txt").write_text(format_rows("{s} {x} {y} {p}\n", ROWS[:3]))
    assert read_rows(tmp_path / "events.txt") == ROWS[:3]


OPENMV_ROWS = [(p, t // 10**6, t // 1000 % 1000, t % 1000, x, y) for t, x, y, p in ROWS]
OPENMV_ROWS.insert(2, (3, 0, 500, 0, 0, 0))  # a trigger


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("type,sec,ms,us,x,y", None),
        ("Type, sec, msec, usec, x, y", None),
        ("type,sec,ms,us,x,y", "p,_,_,t,x,y"),
        ("", "type,s,ms,us,x,y"),
    ],
)
def test_openmv_table_time_components_summed(header, columns, tmp_path):
    np.savetxt(tmp_path / "events.csv", OPENMV_ROWS, "%d", ",", header=header, comments="")
    assert read_rows(tmp_path / "events.csv", columns=columns) == ROWS


def test_openmv_array_error_lists_columns(tmp_path):
    np.save(path := tmp_path / "events.npy", np.array(OPENMV_ROWS, np.uint16))
    with pytest.raises(TvtaError, match="type,s,ms,us,x,y"):
        read_rows(path)
    assert read_rows(path, columns="type,s,ms,us,x,y") == ROWS


def test_seconds_and_nanoseconds_summed_exactly(tmp_path):
    origin_s = 1_798_000_000
    lines = [f"{x},{y},{origin_s + t // 10**6},{t % 10**6 * 1000},{p}\n" for t, x, y, p in ROWS]
    (tmp_path / "events.csv").write_text("x,y,secs,nsecs,polarity\n" + "".join(lines))
    assert read_rows(tmp_path / "events.csv") == [(origin_s * 10**6 + t, x, y, p) for t, x, y, p in ROWS]


def test_redundant_time_columns_require_option(tmp_path):
    (path := tmp_path / "events.csv").write_text("sec,us,x,y,p\n" + format_rows("{s},{t},{x},{y},{p}\n"))
    with pytest.raises(TvtaError, match="--columns _,t_us,x,y,p"):
        read_rows(path)
    assert read_rows(path, columns="_,t_us,x,y,p") == ROWS


def test_inapplicable_option_logs_warning(tmp_path, capsys):
    (tmp_path / "events.tsv").write_text(format_rows("{t}\t{x}\t{y}\t{p}\n"))
    assert read_rows(tmp_path / "events.tsv", stream="left") == ROWS
    assert capsys.readouterr().err == "warning: --stream does not apply to .tsv files\n"


def test_manual_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.csv").write_text(format_rows("{x},{y},{p},{ms}\n", ROWS[1:]))
    exec(*list_code_blocks("docs/recordings.md", "python"), {})
    assert capsys.readouterr().out == "3 19999\n"
