"""A DAVIS346, DVXplorer or EVK4 camera, through neuromorphic-drivers. The driver's ring buffer is the bounded queue."""

from dataclasses import replace

from edge.stream.sources.records import POLL_TIMEOUT_S, SourceItems
from tvta.errors import TvtaError
from tvta.util.log import WarningAggregator

RING_LENGTH = 1024  # buffers of 128 KiB. The driver's default of 4096 would use an eighth of a 4 GB board's memory.


def read_camera_packets(serial: str | None, warn: WarningAggregator) -> SourceItems:
    import neuromorphic_drivers as drivers

    # The three cameras' ring configurations have the same fields and defaults.
    ring = replace(drivers.prophesee_evk4.RingConfiguration(), ring_length=RING_LENGTH)
    message = "cannot open the camera ({}); plug it in, and run neuromorphic-drivers-install-udev-rules once"
    try:
        with drivers.open(serial=serial, iterator_timeout=POLL_TIMEOUT_S, ring_configuration=ring) as camera:
            message = "the camera stopped ({}); check its cable"
            for _, packet in camera:
                if packet and (overflows := packet.polarity_events_overflow_indices) is not None and len(overflows):
                    warn("fell behind, so the camera's queue overflowed and dropped events", count=len(overflows))
                yield packet.polarity_events if packet else None
    except RuntimeError as error:
        raise TvtaError(message.format(error)) from error
