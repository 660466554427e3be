"""Events over UDP. Each packet contains complete records."""

import socket
import sys
import threading
import time
from collections import deque
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from edge.stream.sources.records import POLL_TIMEOUT_S, RECORD, SourceItems, is_invalid_record
from tvta.errors import TvtaError
from tvta.util.interrupts import defer_interrupts
from tvta.util.log import WarningAggregator, log_info

QUEUE_BYTES = 1 << 24  # 1.3 million events
PACKET_OVERHEAD_BYTES = 256
SO_RXQ_OVFL = 40  # makes Linux report the number of packets that the kernel dropped
SENDER_TIMEOUT_S = 1.0


class Packet(NamedTuple):
    data: bytes
    sender: tuple[str, int]
    arrival_s: float


def read_udp_packets(url: str, warn: WarningAggregator) -> SourceItems:
    """Yield all events received since the last item; there are none after a timeout of `POLL_TIMEOUT_S`."""
    with _bind_socket(url) as receiver:
        queue, selector = PacketQueue(warn), SenderSelector(warn)
        threading.Thread(target=_receive_packets, args=(receiver, queue), daemon=True).start()
        host, port = receiver.getsockname()[:2]
        log_info(f"Listening on udp://{host}:{port}")
        while True:
            packets = queue.pop_packets(POLL_TIMEOUT_S)
            complete = [packet for packet in packets if packet.data and len(packet.data) % RECORD.itemsize == 0]
            events, invalid_count = _decode_packets(selector.select_payloads(complete, time.monotonic()))
            if malformed_count := len(packets) - len(complete) + invalid_count:
                warn(f"skipped packets that are not valid {RECORD.itemsize}-byte records", count=malformed_count)
            yield events


def _bind_socket(url: str) -> socket.socket:
    try:
        address = urlsplit(f"udp://:{url[4:]}" if url[4:].isdigit() else url)
        host, port = address.hostname or "127.0.0.1", address.port
    except ValueError:
        port = None
    if port is None:
        raise TvtaError("a UDP source needs the form udp://:PORT, or udp://HOST:PORT to listen beyond this machine")
    receiver = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
    if sys.platform == "linux":
        receiver.setsockopt(socket.SOL_SOCKET, SO_RXQ_OVFL, 1)
    receiver.settimeout(POLL_TIMEOUT_S)
    try:
        receiver.bind((host, port))
    except OSError as error:
        receiver.close()
        raise TvtaError(f"cannot bind the address ({error.strerror})") from error
    return receiver


class PacketQueue:
    """A queue of at most `QUEUE_BYTES`. It drops the oldest packets, which bounds the latency."""

    def __init__(self, warn: WarningAggregator) -> None:
        self._warn, self._condition = warn, threading.Condition()
        self._packets: deque[Packet] = deque()
        self._byte_count = self._dropped_events = self._kernel_drops = self._reported_kernel_drops = 0

    def put_packet(self, packet: Packet, total_kernel_drops: int = 0) -> None:
        with self._condition:
            self._packets.append(packet)
            self._byte_count += len(packet.data) + PACKET_OVERHEAD_BYTES
            self._kernel_drops = max(self._kernel_drops, total_kernel_drops)
            while self._byte_count > QUEUE_BYTES:
                size = len(self._packets.popleft().data)
                self._byte_count -= size + PACKET_OVERHEAD_BYTES
                self._dropped_events += size // RECORD.itemsize
            self._condition.notify()

    def pop_packets(self, timeout_s: float) -> list[Packet]:
        """Remove and return all packets, and warn of any drops since the last call."""
        with defer_interrupts(), self._condition:
            self._condition.wait_for(lambda: self._packets, timeout_s)
            packets, dropped_events = list(self._packets), self._dropped_events
            kernel_drops = self._kernel_drops - self._reported_kernel_drops
            self._packets.clear()
            self._byte_count, self._dropped_events, self._reported_kernel_drops = 0, 0, self._kernel_drops
        if dropped_events:
            self._warn("fell behind, and dropped events", count=dropped_events)
        if kernel_drops:
            self._warn("fell behind, and the system dropped packets", count=kernel_drops)
        return packets


class SenderSelector:
    """Accepts one sender until it times out. Other senders' packets are buffered in case it has stopped."""

    def __init__(self, warn: WarningAggregator) -> None:
        self._warn = warn
        self._last: Packet | None = None  # from the current sender
        self._buffered: list[Packet] = []
        self._buffered_bytes = 0

    def select_payloads(self, packets: list[Packet], now_s: float) -> list[bytes]:
        payloads = []
        for packet in packets:
            if self._last and packet.sender != self._last.sender:
                self._buffered.append(packet)
                self._buffered_bytes += len(packet.data) + PACKET_OVERHEAD_BYTES
                payloads += self._switch_sender_on_timeout(packet.arrival_s)
                continue
            if self._buffered:
                host, port = self._buffered[-1].sender
                self._warn("skipped packets from a second sender", f"{host}:{port}", len(self._buffered))
                self._buffered, self._buffered_bytes = [], 0
            self._last = packet
            payloads.append(packet.data)
        return payloads + self._switch_sender_on_timeout(now_s)

    def _switch_sender_on_timeout(self, now_s: float) -> list[bytes]:
        if not (self._last and self._buffered):
            return []
        if now_s - self._last.arrival_s < SENDER_TIMEOUT_S and self._buffered_bytes < QUEUE_BYTES:
            return []
        packets, self._buffered, self._buffered_bytes = self._buffered, [], 0
        self._last = packets[-1]
        return [packet.data for packet in packets]


def _receive_packets(receiver: socket.socket, queue: PacketQueue) -> None:
    while True:
        try:
            data, ancillary, _, sender = receiver.recvmsg(1 << 16, socket.CMSG_SPACE(4))
        except TimeoutError:
            continue
        except OSError:  # the socket was closed
            return
        total_kernel_drops = int.from_bytes(ancillary[0][2], sys.byteorder) if ancillary else 0
        queue.put_packet(Packet(data, sender[:2], time.monotonic()), total_kernel_drops)


def _decode_packets(payloads: list[bytes]) -> tuple[NDArray, int]:
    """The events of the valid packets, and the number of invalid packets."""
    events = np.frombuffer(b"".join(payloads), RECORD)
    is_invalid = is_invalid_record(events)
    if not is_invalid.any():
        return events, 0
    packet_indices = np.repeat(np.arange(len(payloads)), [len(payload) // RECORD.itemsize for payload in payloads])
    invalid_indices = np.unique(packet_indices[is_invalid])
    return events[~np.isin(packet_indices, invalid_indices)], len(invalid_indices)
