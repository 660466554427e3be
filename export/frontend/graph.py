"""The front end's graph: validates a table of events and an ROI, and traces them to the model's input."""

import numpy as np

from export.frontend import traced
from export.frontend.reasons import INVALID_EVENTS, INVALID_ROI
from export.frontend.tensor import Operand, Tensor, as_tensor, emit, stack_scalars
from tvta.events import Events, Roi
from tvta.frontend.localization import EMPTY_REGION, compute_localization
from tvta.frontend.utterance import MAX_EVENTS
from tvta.parsing.columns import MAX_SIDE_PX
from tvta.parsing.timestamps import MAX_TIMESTAMP_US
from tvta.settings.voxels import VoxelConfig


def trace_front_end(table: Operand, roi: Operand, config: VoxelConfig) -> dict[str, Tensor]:
    """From int64 [events, (t, x, y, p)] and [x, y, width, height], to the voxels and the localization."""
    t_us, x, y, polarity = (table[:, column] for column in range(4))
    events, region = Events(t_us, x, y, (polarity > 0).astype(np.int64)), Roi(*(roi[index] for index in range(4)))
    is_valid_time = (t_us > -MAX_TIMESTAMP_US) & (t_us < MAX_TIMESTAMP_US)
    is_valid_pixel = (x >= 0) & (x < MAX_SIDE_PX) & (y >= 0) & (y < MAX_SIDE_PX)
    are_valid_events = (is_valid_time & is_valid_pixel & (polarity >= -1) & (polarity <= 1)).all()
    has_roi, is_auto = _is_valid_roi(region), (roi == -1).all()
    is_valid_roi = has_roi | is_auto | (roi == 0).all()

    def voxelize_word() -> tuple[Operand, ...]:
        strides = as_tensor(2 ** np.arange(32))
        stride: Operand = strides[traced.bisect_left(strides * MAX_EVENTS, t_us.size)]  # as in `collect_utterance`
        sample = events[::stride]
        word = compute_localization(sample, config, region, has_roi, is_auto, stride, traced)
        voxels = traced.voxelize(word.apply(sample, config, traced), config)
        return voxels, word.reason, word.roi, (word.start_us, word.end_us), word.lost

    def reject_input() -> tuple[Operand, ...]:
        reason = traced.where(are_valid_events, traced.where(is_valid_roi, EMPTY_REGION, INVALID_ROI), INVALID_EVENTS)
        return emit("Expand", np.float32(0), config.shape), reason, region, (0, 0), 0.0

    is_valid = are_valid_events & is_valid_roi & (t_us.size > 0)
    voxels, reason, mouth, span_us, lost = traced.cond(is_valid, voxelize_word, reject_input)
    return {
        "voxels": voxels,
        "front_end_reason": reason,
        "mouth": stack_scalars(*mouth),
        "span_us": stack_scalars(*span_us),
        "lost": lost.astype(np.float32),
    }


def _is_valid_roi(roi: Roi) -> Operand:
    """The condition of `Roi.from_values`."""
    overlaps_sensor = (roi.x >= 1 - roi.width) & (roi.y >= 1 - roi.height)
    return overlaps_sensor & (traced.min(roi.width, roi.height) >= 1) & (traced.max(*roi) <= MAX_SIDE_PX)
