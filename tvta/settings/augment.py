"""The settings of data augmentation."""

from typing import Annotated

from msgspec import Meta

from tvta.settings.schema import IntUpTo1024, Record, ZeroTo100, ZeroToOne

Factor = Annotated[float, Meta(ge=1, le=100)]  # the scale is drawn log-uniformly from 1 / factor to factor


class AugmentConfig(Record, frozen=True):
    """Lengths are in pixels of the model's sensor."""

    shift_px: IntUpTo1024 = 4  # a random 88 out of the central 96
    flip: ZeroToOne = 0.5
    holes: IntUpTo1024 = 4
    hole_px: IntUpTo1024 = 20
    zoom_px: IntUpTo1024 = 26
    zoom_pads_each_side: bool = False  # zooming out adds up to `zoom_px` on each side, instead of in total
    time_masks: IntUpTo1024 = 6
    time_mask_fraction: ZeroToOne = 0.2

    # The variation between cameras, speakers and rooms that remains after the front end.
    size: Factor = 1.0
    tilt_degrees: Annotated[float, Meta(ge=0, le=90)] = 0.0
    speed: Factor = 1.0
    gain: Factor = 1.0
    thinning: Factor = 1.0  # at least 1 / thinning of the events remain, and the gain compensates
    noise: ZeroTo100 = 0.0  # the maximum noise rate, as a multiple of the normalized event rate
    cut_off_px: IntUpTo1024 = 0  # how far the edge of the camera's sensor may extend into the view
    edge_ms: IntUpTo1024 = 0  # the maximum jitter of each endpoint
    faded: ZeroToOne = 0.0  # the fraction of clips whose low-rate start and end are trimmed, as noise would cause
    margin_ms: IntUpTo1024 = 0  # the maximum padding before the word, and after it
    spliced: ZeroToOne = 0.0  # the fraction of clips whose second half comes from another clip of the same word
    swapped_ends: ZeroToOne = 0.0  # the probability that each end is replaced by random frames of another clip
    new_neighbours: ZeroToOne = 0.0  # the probability that each end is replaced by the opposite end of another clip
    swapped_middle: ZeroToOne = 0.0  # the probability that a random interval is replaced by frames of another clip

    @property
    def transforms_events(self) -> bool:
        factors = (self.size, self.speed, self.gain, self.thinning)
        amounts = (self.tilt_degrees, self.noise, self.cut_off_px, self.edge_ms, self.faded, self.margin_ms)
        return max(factors) > 1 or max(amounts) > 0
