"""Decides when a stream's rejections justify suggesting orientation options."""

from collections.abc import Callable

from tvta.events import Events, ReadOptions
from tvta.frontend.orientation import suggest_orientation
from tvta.util.log import WarningAggregator

CHECK_PERIOD_BINS = 200


class OrientationAdvisor:
    """Warns once, when two checks agree or the stream ends after one. It is inactive while most words are accepted."""

    def __init__(self, options: ReadOptions, get_events: Callable[[], Events], warn: WarningAggregator) -> None:
        """`get_events` returns the stream's recent events, oriented by `options`."""
        self.options, self._get_events, self._warn = options, get_events, warn
        self.net_accept_count = 0  # accepted minus rejected segments
        self._advice: str | None = None
        self._checked_bin: int | None = None

    def check_orientation(self, now: int) -> None:
        is_due = self._checked_bin is None or abs(now - self._checked_bin) >= CHECK_PERIOD_BINS
        if is_due and self.net_accept_count <= 0 and self._advice not in self._warn.counts:
            advice, self._checked_bin = suggest_orientation(self._get_events(), self.options), now
            if advice == self._advice:
                self.report_advice()
            self._advice = advice or self._advice

    def report_advice(self) -> None:
        if self._advice and self.net_accept_count <= 0:
            self._warn.update_condition(self._advice, True)
