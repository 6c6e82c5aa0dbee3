"""Applies the rules to a Profile's signals, and builds the Report."""

import dataclasses
import linecache
from collections.abc import Iterable
from pathlib import Path

from fp16doctor.credentials import conceal
from fp16doctor.diagnosis.advice import fix_for, message_for, title_for
from fp16doctor.diagnosis.phrases import worded_values
from fp16doctor.diagnosis.rule import Match, Rule, fill
from fp16doctor.diagnosis.selection import Selection
from fp16doctor.diagnosis.verdict import headline, is_fault, verdict
from fp16doctor.formats import judging, reworded
from fp16doctor.records.profile import Profile, Signal
from fp16doctor.records.report import SEVERITIES, Finding, Report


def diagnose(profile: Profile, selection: Selection) -> Report:
    """Judge a profile by the selection's rules, in the 16-bit format of its run."""
    with judging(profile.run.dtype):
        return _diagnosed(profile, selection)


def _diagnosed(profile: Profile, selection: Selection) -> Report:
    matched = match(profile.signals, selection.rules)
    findings = [(rule, finding(rule, signal, profile.run.mode)) for rule, signal in matched]
    shown = tuple(found for rule, found in findings if selection.shows(rule, found.source or ""))
    judged = verdict(matched, profile.run.steps)
    return Report(
        verdict=judged,
        findings=shown,
        loss_scale=None if judged.startswith("broken") else profile.window,
        modules=profile.modules,
        run=profile.run,
        ignored=len(findings) - len(shown),
        gradient_error=profile.gradient_error,
        map=profile.map,
        noise_floor=profile.noise_floor,
        headline=reworded(headline(judged, matched, profile.run)),
        output_error=profile.output_error,
        generation=profile.generation,
        starting_scale=profile.starting_scale,
    )


def match(signals: Iterable[Signal], rules: Iterable[Rule]) -> list[Match]:
    """Pair each signal with the rules that hold for it, and drop the pairs that repeat another's fault.

    They are sorted worst first, and otherwise keep the signals' order, so a cause comes before its effects.
    """
    by_kind: dict[str, list[Rule]] = {}
    for rule in rules:
        for kind in {condition.signal for condition in rule.when}:
            by_kind.setdefault(kind, []).append(rule)
    matched: list[Match] = []
    for measured in signals:
        signal = dataclasses.replace(measured, values=worded_values(measured))
        holding = [rule for rule in by_kind.get(signal.kind, ()) if rule.holds(signal)]
        specific = any(rule.built_in and not rule.fallback for rule in holding)
        matched += [(rule, signal) for rule in holding if not (rule.fallback and specific)]
    matched.sort(key=lambda pair: (SEVERITIES.index(pair[0].severity), pair[0].verdict != "broken-in-fp32"))
    return _one_for_each_place(matched)


def finding(rule: Rule, signal: Signal, mode: str = "autocast") -> Finding:
    """The finding for a signal that `rule` holds for, with its source line and its texts filled in."""
    site, worded = signal.site, reworded if rule.built_in else str
    if site.file:
        linecache.checkcache(site.file)
    source = linecache.getline(site.file, site.line).strip() if site.file and site.line else ""
    return Finding(
        code=rule.code,
        name=rule.name,
        title=worded(title_for(rule, signal)),
        severity=rule.severity,
        phase=signal.phase,
        op=site.op,
        module=site.module,
        file=_short_path(site.file) if site.file else None,
        line=site.line,
        source=conceal(source) or None,
        message=fill(worded(message_for(rule, signal)), signal),
        fix=fill(worded(fix_for(rule, signal, mode)), signal),
        step=signal.step,
        values=signal.values,
        edits=rule.edits if source else (),
    )


def _one_for_each_place(matched: list[Match]) -> list[Match]:
    """Keep the first match of each rule on each line, counting all the rules about large values as one.

    A line that overflows has no headroom either, and one whose cast overflows has a product that does too. For the same
    reason, a peak in a module that has a fault is dropped.
    """
    kept, taken = [], set()
    at_fault = {signal.site.module for rule, signal in matched if is_fault(rule, signal)} - {None, ""}
    for rule, signal in matched:
        by_size = rule.built_in and signal.kind in ("peak", "overflow", "hidden-overflow")
        place = ("size" if by_size else rule.code, *signal.site[1:], signal.values.get("entry"))
        redundant = rule.built_in and signal.kind == "peak" and signal.site.module in at_fault
        if place not in taken and not redundant:
            taken.add(place)
            kept.append((rule, signal))
    return kept


def _short_path(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file
