"""Each FP16 op's peak over the steps, in constant memory."""

import math
from dataclasses import dataclass

from fp16doctor.analysis.peaks import Peak
from fp16doctor.analysis.thresholds import GROWTH_FEWEST_STEPS, GROWTH_LEAST_FIT, GROWTH_LEAST_RISE
from fp16doctor.formats import HALF
from fp16doctor.records.profile import Signal, Site


@dataclass
class _Series:
    """One op's largest peak, and the running sums for a least-squares line of log2(peak) against the step."""

    first: float
    largest: Peak
    largest_at: int
    last: float = 0.0
    count: int = 0
    x: float = 0.0
    y: float = 0.0
    xx: float = 0.0
    xy: float = 0.0
    yy: float = 0.0

    def add(self, step: int, peak: Peak) -> None:
        if peak.value > self.largest.value:
            self.largest, self.largest_at = peak, step
        level = math.log2(peak.value)
        self.last, self.count = peak.value, self.count + 1
        self.x, self.y = self.x + step, self.y + level
        self.xx, self.xy, self.yy = self.xx + step**2, self.xy + step * level, self.yy + level**2

    def steady_slope(self) -> float | None:
        """The peak's growth in powers of two a step, or None unless it rises steadily over enough steps."""
        spread_x, spread_y = self.xx - self.x**2 / self.count, self.yy - self.y**2 / self.count
        together = self.xy - self.x * self.y / self.count
        rises = together > GROWTH_LEAST_RISE
        if self.count < GROWTH_FEWEST_STEPS or not rises or together**2 < GROWTH_LEAST_FIT * spread_x * spread_y:
            return None
        return together / spread_x


class PeakHistory:
    """Tracks each op's peak over the steps, and gives the "peak" and "growth" signals."""

    def __init__(self) -> None:
        self._series: dict[Site, _Series] = {}

    def add(self, step: int, peaks: dict[Site, Peak]) -> None:
        for site, peak in peaks.items():
            if peak.value > 0:
                self._series.setdefault(site, _Series(peak.value, peak, step)).add(step, peak)

    def largest(self) -> float:
        return max((series.largest.value for series in self._series.values()), default=0.0)

    def peaks(self) -> list[Signal]:
        return [peak_signal(site, series.largest, series.largest_at) for site, series in self._series.items()]

    def growth(self) -> list[Signal]:
        """A signal for the growing op that will overflow first, if any. The ops around it grow with it."""
        signals = []
        for site, series in self._series.items():
            if (slope := series.steady_slope()) and series.last > series.first:
                left = math.ceil(math.log2(HALF.largest / series.last) / slope)
                values = {"first": series.first, "last": series.last, "steps": series.count, "steps_left": left}
                signals.append(Signal("growth", site, values))
        return sorted(signals, key=lambda signal: signal.values["steps_left"])[:1]


def peak_signal(site: Site, peak: Peak, step: int) -> Signal:
    values = {"peak": peak.value, "input_peak": peak.input_value, "headroom": HALF.largest / peak.value}
    values["input_headroom"] = HALF.largest / max(peak.input_value, 1.0)
    return Signal("peak", site, values, step=step)
