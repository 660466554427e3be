"""Formats that contain more than one array of events: HDF5, archives, bags and cameras' own files."""

import sqlite3
import struct
import subprocess
import sys
import tracemalloc
from contextlib import closing

import faery
import h5py
import hdf5plugin
import numpy as np
import pytest
from faery.extension import aedat
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from tests.support import make_event_array
from tests.tvta.test_raw import encode_evt3
from tests.tvta.test_recordings import ROWS, read_rows, to_matrix, write_hdf5, write_with_faery
from tvta.errors import TvtaError
from tvta.io import read_events, read_recording

EVENTS = make_event_array(*zip(*ROWS, strict=True))
UNIX_US = 1_798_000_000_000_000
UNIX_ROWS = [(UNIX_US + t, x, y, p) for t, x, y, p in ROWS]


def read_in_subprocess(path, setup=""):
    code = f"import sys\n{setup}\nfrom tvta.io import read_events\nprint(len(read_events(sys.argv[1])))"
    return subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True).stderr


@pytest.mark.parametrize("compression", [hdf5plugin.Blosc("zstd"), hdf5plugin.Zstd()])
def test_dsec_time_offset_and_filters(compression, tmp_path):
    events = np.repeat(EVENTS, 1000)  # a filter skips what it cannot shrink
    with h5py.File(path := tmp_path / "events.h5", "w") as file:
        for name, dtype in zip("txyp", ("u4", "u2", "u2", "u1"), strict=True):
            file.create_dataset(f"events/{name}", data=events[name].astype(dtype), **compression)
        file.update({"t_offset": UNIX_US, "ms_to_idx": np.arange(9)})
    assert read_rows(path)[::1000] == UNIX_ROWS
    assert read_in_subprocess(path) == ""
    assert "pip install '.[hdf5]'" in read_in_subprocess(path, "sys.modules['hdf5plugin'] = None")


def test_ecf_filter_error_names_converter(tmp_path):
    with h5py.File(tmp_path / "events.hdf5", "w") as file:
        options = {"chunks": (4,), "compression": 0x8ECF, "allow_unknown_filter": True}
        file.create_dataset("CD/events", (4,), EVENTS.dtype, **options).id.write_direct_chunk((0,), b"packed")
    with pytest.raises(TvtaError, match=r"ECF .*metavision_file_to_dat"):
        read_rows(tmp_path / "events.hdf5")


def test_hdf5_stream_selection(tmp_path):
    left = np.array([(x, y, t / 1e6, 2 * p - 1) for t, x, y, p in UNIX_ROWS])
    arrays = {"davis/left/events": left, "davis/right/events": left[:2], "davis/left/imu": np.full((9, 6), 0.5)}
    write_hdf5(path := tmp_path / "stereo.h5", arrays)
    for stream in (None, "davis", "middle"):
        with pytest.raises(TvtaError, match=r"(?=.*--stream).*davis/left/events, .*davis/right/events"):
            read_rows(path, stream=stream)
    assert read_rows(path, stream="left") == UNIX_ROWS
    assert read_rows(path, stream="/davis/right/events") == UNIX_ROWS[:2]


@pytest.mark.parametrize("events", [{"events": to_matrix(EVENTS)}, {f"events/{name}": EVENTS[name] for name in "txyp"}])
@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_non_event_tables_skipped(events, suffix, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / f"scene{suffix}"
    arrays = events | {"poses": rng.normal(size=(9, 4)), "boxes": rng.integers(2, 99, (9, 4))}
    arrays |= {f"imu/{name}": rng.normal(size=9) for name in "txyz"}
    write_hdf5(path, arrays) if suffix == ".h5" else np.savez(path, **arrays)
    assert read_rows(path) == read_rows(path, stream="events") == ROWS


def test_unnamed_archive_requires_columns_option(tmp_path):
    np.savez(path := tmp_path / "events.npz", *(EVENTS[name] for name in "yxpt"), t_offset=UNIX_US)
    with pytest.raises(TvtaError, match=r"arr_0, arr_1, arr_2, arr_3 .*--columns"):
        read_rows(path)
    assert read_rows(path, columns="y,x,p,t") == UNIX_ROWS


@pytest.mark.parametrize("event_type", [0x00, 0x0C])
def test_dat_bit_layout(event_type, tmp_path):
    """Each event is a 32-bit time, then 14 bits of x, 14 of y and 4 of polarity."""
    words = b"".join(struct.pack("<II", t, x | y << 14 | p << 28) for t, x, y, p in ROWS)
    (tmp_path / "car_td.dat").write_bytes(b"% Data file\n% Version 2\n" + bytes([event_type, 8]) + words)
    assert read_rows(tmp_path / "car_td.dat", time_unit="ms", columns="x,y,p,t") == ROWS  # the format fixes both


@pytest.mark.parametrize(("name", "version"), [("a.aedat", "2.0"), ("a.aedat", "3.1"), ("a.aedat2", "2.0")])
def test_old_aedat_error_names_converter(name, version, tmp_path):
    (tmp_path / name).write_bytes(f"#!AER-DAT{version}\r\n".encode() + bytes(80))
    with pytest.raises(TvtaError, match=f"AEDAT {version} .* convert it to AEDAT4"):
        read_rows(tmp_path / name)


def write_aedat(path, cameras, compression=aedat.LZ4_DEFAULT):
    """`cameras` gives each one's packets by its name."""

    def describe_track(number, camera):
        attribute = aedat.DescriptionAttribute
        size = {"sizeX": attribute("int", 128), "sizeY": attribute("int", 128), "source": attribute("string", camera)}
        info = aedat.DescriptionNode("info", f"/outInfo/{number}/info/", size, [])
        attributes = {"typeIdentifier": attribute("string", "EVTS")}
        return aedat.DescriptionNode(str(number), f"/outInfo/{number}/", attributes, [info])

    root = aedat.DescriptionNode("outInfo", "/outInfo/", {}, [describe_track(*each) for each in enumerate(cameras)])
    with aedat.Encoder(path, [root], compression) as encoder:
        for number, packets in enumerate(cameras.values()):
            for packet in packets:
                encoder.write(number, packet.astype(faery.EVENTS_DTYPE))


def test_aedat_stream_selection(tmp_path):
    write_aedat(path := tmp_path / "stereo.aedat4", {"left": [EVENTS], "right": [EVENTS[:2]]})
    with pytest.raises(TvtaError, match=r"\(0/left, 1/right\).*--stream"):
        read_rows(path)
    assert (read_rows(path, stream="0"), read_rows(path, stream="right")) == (ROWS, ROWS[:2])


def salvage_rows(path):
    return [row for events in read_recording(path, salvage=True) for row in events.to_array().tolist()]


@pytest.mark.parametrize("compression", [aedat.LZ4_DEFAULT, aedat.ZSTD_DEFAULT, None])
def test_truncated_aedat_salvages_complete_packets(compression, tmp_path, capsys):
    write_aedat(tmp_path / "complete.aedat4", {"camera": np.array_split(EVENTS, 4)}, compression)
    content = (tmp_path / "complete.aedat4").read_bytes()
    with aedat.Decoder(tmp_path / "complete.aedat4") as decoder:
        sizes = [packet.size for packet in decoder.file_data_definitions()]
    ends = 18 + int.from_bytes(content[14:18], "little") + np.cumsum(np.add(sizes, 8))
    for length in range(ends[0], len(content) - 8, 7):
        (path := tmp_path / f"{length}.aedat4").write_bytes(content[:length])
        count = np.count_nonzero(ends <= length)
        assert salvage_rows(path) == ROWS[:count]
        if count < 4:
            assert f"{path}: truncated" in (stderr := capsys.readouterr().err) and f"first {count} events" in stderr
            with pytest.raises(TvtaError, match=r"truncated.*tvta show"):
                read_rows(path)


@pytest.mark.parametrize("name", ["events.dat", "events.raw"])
def test_truncated_prophesee_file_salvages_complete_events(name, tmp_path, capsys):
    write_with_faery(path := tmp_path / name, EVENTS, **({"version": "evt2"} if name.endswith("raw") else {}))
    path.write_bytes(path.read_bytes()[:-1])
    assert salvage_rows(path) == salvage_rows(path) == ROWS[:3]
    (line,) = capsys.readouterr().err.splitlines()
    assert "first 3 events, which last 1.000 s" in line


def write_bag(path, topics, writer, package="dvs_msgs"):
    """The messages are packed here, field by field, from the definitions in dvs_msgs."""
    is_ros1 = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    time = "time" if is_ros1 else "builtin_interfaces/Time"
    store.register(get_types_from_msg(f"uint16 x\nuint16 y\n{time} ts\nbool polarity", f"{package}/msg/Event"))
    fields = f"std_msgs/Header header\nuint32 height\nuint32 width\n{package}/Event[] events"
    store.register(get_types_from_msg(fields, f"{package}/msg/EventArray"))

    def pack_message(rows):
        events = [struct.pack("<HHII?", x, y, t // 10**6, t % 10**6 * 1000, p) for t, x, y, p in rows]
        if is_ros1:
            return bytes(16) + struct.pack("<III", 128, 128, len(rows)) + b"".join(events)
        # CDR aligns each field to its size, so a later event starts two bytes early and has two more before its time.
        later = [b"\0" + event[:4] + b"\0\0" + event[4:] for event in events[1:]]
        head = b"\0\1\0\0" + struct.pack("<IIIxxxxIII", 0, 0, 1, 128, 128, len(rows))
        return head + b"".join(events[:1] + later)

    with writer(path) as bag:
        bag.add_connection("/chatter", "std_msgs/msg/String", typestore=store)
        for topic, rows in topics.items():
            connection = bag.add_connection(topic, f"{package}/msg/EventArray", typestore=store)
            for index, message in enumerate([rows[:3], [], rows[3:]]):
                bag.write(connection, index + 1, pack_message(message))


BAGS = {
    "events.bag": rosbag1.Writer,
    "sqlite": lambda path: rosbag2.Writer(path, version=8),
    "mcap": lambda path: rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin.MCAP),
}


@pytest.mark.parametrize("name", BAGS)
def test_bag_topic_selection(name, tmp_path):
    write_bag(path := tmp_path / name, {"/left/events": UNIX_ROWS, "/right/events": UNIX_ROWS[:2]}, BAGS[name])
    with pytest.raises(TvtaError, match=r"\(/left/events, /right/events\).*--stream"):
        read_rows(path)
    file = next(each for each in path.iterdir() if each.suffix != ".yaml") if path.is_dir() else path
    assert (read_rows(path, stream="left"), read_rows(file, stream="/right/events")) == (UNIX_ROWS, UNIX_ROWS[:2])
    file.write_bytes(file.read_bytes()[:600])
    with pytest.raises(TvtaError, match="not a readable ROS bag"):
        read_rows(path, stream="left")


def write_humble_bag(path, write):
    """A SQLite bag without message definitions. `write` takes a path and a writer."""
    write(path, BAGS["sqlite"])
    with closing(sqlite3.connect(path / f"{path.name}.db3")) as database, database:
        database.execute("DROP TABLE message_definitions")
        database.execute("UPDATE schema SET schema_version = 3")


@pytest.mark.parametrize("package", ["dvs_msgs", "prophesee_event_msgs"])
def test_event_list_bag_without_definitions(package, tmp_path):
    write_humble_bag(tmp_path / "bag", lambda path, writer: write_bag(path, {"/events": UNIX_ROWS}, writer, package))
    assert read_rows(tmp_path / "bag") == UNIX_ROWS


def write_packet_bag(path, writer, message_type, encoding="evt3"):
    """ROWS as EVT3 from a 320 x 240 sensor, split into messages in the middle of events."""
    is_ros1 = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    fields = "std_msgs/Header header,uint32 height,uint32 width,uint64 seq,uint64 time_base,string encoding"
    store.register(get_types_from_msg(f"{fields},bool is_bigendian,uint8[] events".replace(",", "\n"), message_type))
    stamp = store.types["builtin_interfaces/msg/Time"](0, 0)
    header = store.types["std_msgs/msg/Header"](*[0] * is_ros1, stamp, "")
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    data = np.frombuffer(encode_evt3([(t, x, y, p, 1) for t, x, y, p in ROWS]), np.uint8)
    with writer(path) as bag:
        connection = bag.add_connection("/event_camera/events", message_type, typestore=store)
        for index, start in enumerate(range(0, len(data), 6)):
            message = store.types[message_type](header, 240, 320, index, 0, encoding, False, data[start : start + 6])
            bag.write(connection, index + 1, serialize(message, message_type))


@pytest.mark.parametrize("name", ["events.bag", "mcap", "humble"])
@pytest.mark.parametrize("message_type", ["event_camera_msgs/msg/EventPacket", "event_array_msgs/msg/EventArray"])
def test_evt3_bag_decoded_across_messages(name, message_type, tmp_path):
    if name == "humble":
        write_humble_bag(tmp_path / name, lambda path, writer: write_packet_bag(path, writer, message_type))
    else:
        write_packet_bag(tmp_path / name, BAGS[name], message_type)
    assert read_rows(tmp_path / name) == ROWS
    assert read_rows(tmp_path / name, rotate=180) == [(t, 319 - x, 239 - y, p) for t, x, y, p in ROWS]


@pytest.mark.parametrize("encoding", ["mono", "libcaer_cmp"])
def test_other_bag_encoding_names_converter(encoding, tmp_path):
    write_packet_bag(tmp_path / "a.bag", rosbag1.Writer, "event_camera_msgs/msg/EventPacket", encoding)
    with pytest.raises(TvtaError, match=f"'{encoding}' .*event_camera_tools"):
        read_rows(tmp_path / "a.bag")


def test_bag_without_events_lists_types(tmp_path):
    write_bag(tmp_path / "talk.bag", {}, rosbag1.Writer)
    with pytest.raises(TvtaError, match="only std_msgs/msg/String"):
        read_rows(tmp_path / "talk.bag")


def test_missing_rosbags_names_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rosbags.highlevel", None)
    (tmp_path / "events.bag").touch()
    with pytest.raises(TvtaError, match=r"pip install '\.\[ros\]'"):
        read_events(tmp_path / "events.bag")


@pytest.mark.parametrize("name", ["events.npy", "events.npz", "events.h5", "events.dat"])
def test_peak_memory_independent_of_length(name, tmp_path):
    writers = {
        "npy": np.save,
        "npz": np.savez,
        "h5": lambda path, e: write_hdf5(path, {"e": e}),
        "dat": write_with_faery,
    }
    peaks = []
    for count in (1 << 20, 1 << 22):
        index = np.arange(count)
        writers[name.partition(".")[2]](
            tmp_path / name, make_event_array(index * 10, index % 128, index % 127, index % 2)
        )
        tracemalloc.start()
        assert sum(map(len, read_recording(tmp_path / name))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (1 << 20)  # a third of a byte for each further event
