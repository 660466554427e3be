"""The reasons for a rejection. A graph has no exceptions and no strings, so it outputs an index into `REASONS`."""

from edge.prediction import LOW_CONFIDENCE, NOT_A_WORD
from tvta.frontend.localization import EMPTY_REGION, NO_MOTION, NO_MOUTH, TOO_LONG
from tvta.parsing.columns import MAX_SIDE_PX

INVALID_EVENTS = f"each event must be t in microseconds, x and y from 0 to {MAX_SIDE_PX - 1}, and p as 0/1 or -1/+1"
INVALID_ROI = f"the region must lie on the sensor, with a width and a height from 1 to {MAX_SIDE_PX}"

# Users' programs depend on these indexes, so only append.
REASONS = ("", LOW_CONFIDENCE, NOT_A_WORD, NO_MOTION, NO_MOUTH, EMPTY_REGION, TOO_LONG, INVALID_EVENTS, INVALID_ROI)
FIRST_ERROR_CODE = REASONS.index(EMPTY_REGION)  # for this reason and the later ones, `Recognizer` raises an error


def get_reason_code(reason: str | None) -> int:
    return REASONS.index(reason or "")
