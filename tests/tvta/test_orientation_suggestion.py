import re

import numpy as np
import pytest

from tests.tvta.scenes import make_face, make_flicker, make_noise
from tvta.events import Events, ReadOptions, as_events
from tvta.frontend.mouth import detect_mouth
from tvta.frontend.orientation import suggest_orientation

FACE = make_face(170, 190, 40, (346, 260))


@pytest.mark.parametrize("flip", [None, "x", "y"])
@pytest.mark.parametrize("rotate", [0, 90, 180])
@pytest.mark.parametrize("camera_degrees", [0, 90, 180, 270])
def test_suggested_rotation_gives_upright_face(camera_degrees, rotate, flip):
    recording, options = as_events(FACE, ReadOptions(rotate=camera_degrees)), ReadOptions(rotate=rotate, flip=flip)
    if suggestion := suggest_orientation(as_events(recording, options), options):
        rotate = 0 if "remove --rotate" in suggestion else int(re.findall(r"--rotate (\d+)", suggestion)[0])
        assert rotate != options.rotate
    mouth = detect_mouth(as_events(recording, ReadOptions(rotate=rotate, flip=flip)))
    assert (mouth.x, mouth.y) == pytest.approx((173, 190), abs=8)  # x is 170, or 176 in a mirror


@pytest.mark.parametrize("is_inverted", [False, True])
def test_mouth_that_brightens_suggests_inverting_polarity(is_inverted):
    is_closing = FACE.t_us > 1_300_000  # the lips move from 1 to 1.6 s, and darken during the first half
    on_lips = (np.abs(FACE.y - 190) < 8) & (np.abs(FACE.x - 170) < 22)
    events = Events(FACE.t_us, FACE.x, FACE.y, np.where(on_lips, is_closing, FACE.on) != is_inverted)
    assert suggest_orientation(events) == ("ON and OFF look swapped: add --invert-polarity" if is_inverted else None)


@pytest.mark.parametrize(
    "events", [FACE[:0], FACE[:1], make_noise(0.2, (0, 2000), (346, 260)), make_flicker((9, 9), ms=(0, 2000))]
)
def test_recording_without_face_gives_no_suggestion(events):
    assert suggest_orientation(events) is None
