"""ROS 1 and ROS 2 bags, deserialized by rosbags. A message contains either a list of events or encoded bytes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tvta.errors import TvtaError
from tvta.events import EventReader, Events, ReadOptions
from tvta.io.evt import EVT3
from tvta.io.raw import RawDecoder
from tvta.io.streams import choose_stream
from tvta.parsing.orientation import SensorSize

RECORD = np.dtype([("t_ns", np.int64), ("x", np.int32), ("y", np.int32), ("p", np.int16)])
_EVENT = "uint16 x\nuint16 y\nbuiltin_interfaces/Time ts\nbool polarity"
_HEADER = "std_msgs/Header header\nuint32 height\nuint32 width\n"
_PACKET = f"{_HEADER}uint64 seq\nuint64 time_base\nstring encoding\nbool is_bigendian\nuint8[] events"
# SQLite bags of ROS 2 Humble and earlier do not store the definitions of their messages.
DEFINITIONS = {
    "dvs_msgs/msg/Event": _EVENT,
    "dvs_msgs/msg/EventArray": f"{_HEADER}Event[] events",
    "prophesee_event_msgs/msg/Event": _EVENT,
    "prophesee_event_msgs/msg/EventArray": f"{_HEADER}Event[] events",
    "event_array_msgs/msg/EventArray": _PACKET,
    "event_camera_msgs/msg/EventPacket": _PACKET,
}


def is_bag_directory(path: Path) -> bool:
    """A ROS 2 bag is a directory."""
    return (path / "metadata.yaml").is_file()


def read_bag(path: Path, options: ReadOptions) -> Iterator[Events | SensorSize]:
    reader, decoder = EventReader(), RawDecoder(EVT3)
    for message in _read_messages(path, options.stream):
        if message.width and message.height:
            decoder.sensor = SensorSize(message.width, message.height)
            yield decoder.sensor
        encoding = getattr(message, "encoding", None)
        if encoding == "evt3":
            yield decoder.decode_bytes(message.events.tobytes())
        elif encoding is not None:
            fix = "convert the topic to dvs_msgs with the republish node of event_camera_tools"
            raise TvtaError(f"the encoding '{encoding}' is not supported; {fix}")
        elif message.events:
            rows = [(e.ts.sec * 10**9 + e.ts.nanosec, e.x, e.y, e.polarity) for e in message.events]
            yield reader.read(np.array(rows, RECORD))
    decoder.log_outliers(path)


def _read_messages(path: Path, stream: str | None) -> Iterator[Any]:
    try:
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_types_from_msg, get_typestore
    except ImportError as error:
        raise TvtaError("reading a ROS bag needs rosbags; in TVTA's directory, run: pip install '.[ros]'") from error

    store = get_typestore(Stores.ROS2_HUMBLE)
    for name, definition in DEFINITIONS.items():
        store.register(get_types_from_msg(definition, name))
    try:
        with AnyReader([path], default_typestore=store) as bag:
            for connection, _, content in bag.messages(_select_connections(bag, stream)):
                yield bag.deserialize(content, connection.msgtype)
    except TvtaError:
        raise
    except Exception as error:  # each storage and each compression format has its own error types
        raise TvtaError(f"not a readable ROS bag of events ({error})") from error


def _select_connections(bag: Any, stream: str | None) -> list[Any]:
    connections = [each for each in bag.connections if _is_event_type(bag.typestore.fielddefs, each.msgtype)]
    if not connections:
        types = ", ".join(sorted({each.msgtype for each in bag.connections})[:8]) or "no messages"
        fix = "record or convert the events as dvs_msgs/EventArray or event_camera_msgs/EventPacket"
        raise TvtaError(f"has no topic of a known event type, only {types}; {fix}")
    topic = choose_stream(sorted({each.topic for each in connections}), stream)
    return [each for each in connections if each.topic == topic]


def _is_event_type(definitions: dict[str, Any], name: str) -> bool:
    """Other drivers' packages define the same messages under their own names."""
    fields = dict(definitions[name][1]) if name in definitions else {}
    has_event_fields = name.replace("EventArray", "Event") in definitions or "encoding" in fields
    return {"width", "height", "events"} <= set(fields) and has_event_fields
