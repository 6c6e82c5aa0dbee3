"""Reduces signals that repeat over many steps to one for each site."""

import dataclasses
from collections.abc import Iterable

from fp16doctor.records.profile import Signal, Site


class FirstSightings:
    """Keeps one signal for each kind and site: the one with the largest peak, dated to the step it first appeared."""

    def __init__(self) -> None:
        self._signals: dict[tuple[str, Site], Signal] = {}

    def add(self, signals: Iterable[Signal], step: int) -> None:
        for signal in signals:
            key = (signal.kind, signal.site)
            first = self._signals.setdefault(key, dataclasses.replace(signal, step=step))
            if signal.values.get("peak", 0) > first.values.get("peak", 0):
                self._signals[key] = dataclasses.replace(signal, step=first.step)

    @property
    def signals(self) -> list[Signal]:
        return list(self._signals.values())


def median_signals(signals: list[Signal]) -> list[Signal]:
    """For each kind and site, the signal with the median `share` over the steps, since one step proves little."""
    groups: dict[tuple[object, ...], list[Signal]] = {}
    for signal in signals:
        groups.setdefault((signal.kind, signal.site, signal.values.get("tensor")), []).append(signal)
    return [sorted(group, key=lambda one: one.values["share"])[(len(group) - 1) // 2] for group in groups.values()]
