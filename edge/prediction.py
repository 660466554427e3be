"""The recognition result for one utterance."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvta.events import Roi

NOT_A_WORD = "not a word that the model knows"
LOW_CONFIDENCE = "no word is likely enough"


class Candidate(NamedTuple):
    word: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    """Positions are in camera pixels, and times are on the camera's clock."""

    word: str | None  # None if the utterance is rejected; `reason` then gives the cause
    probability: float  # of the best candidate
    logits: NDArray[np.float32]  # in the order of `Recognizer.words`
    visemes: tuple[str, ...]
    events: int  # the number of input events, before cropping
    candidates: tuple[Candidate, ...]  # the most probable words, in descending order
    reason: str | None
    roi: Roi
    start_us: int
    end_us: int  # exclusive
    lost: float  # the fraction of the word's events after the model's last frame
    _suggest: Callable[[], str | None] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def suggestion(self) -> str | None:
        """For a rejection, the orientation options that give a clear face, if any. Lazy, because it takes a few ms."""
        return self._suggest() if self._suggest else None

    def as_json(self) -> dict[str, Any]:
        """Return all fields except `logits`, and any `suggestion`, in a form that `json.dumps` accepts."""
        fields = {name: value for name, value in vars(self).items() if name not in ("logits", "_suggest", "suggestion")}
        if self.suggestion:
            fields["suggestion"] = self.suggestion
        return fields | {"candidates": [candidate._asdict() for candidate in self.candidates]}
