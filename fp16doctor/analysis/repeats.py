"""Reduces signals that come again on many steps to one for each place."""

import dataclasses
from collections.abc import Iterable

from fp16doctor.records.profile import Signal, Site


class FirstSightings:
    """One signal for each kind and site, in order of first sight, with that step and the largest peak since."""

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
    """For each place, the signal of the step with the middling `share`, since a single step proves little."""
    groups: dict[tuple[object, ...], list[Signal]] = {}
    for signal in signals:
        groups.setdefault((signal.kind, signal.site, signal.values.get("tensor")), []).append(signal)
    return [sorted(group, key=lambda one: one.values["share"])[(len(group) - 1) // 2] for group in groups.values()]
