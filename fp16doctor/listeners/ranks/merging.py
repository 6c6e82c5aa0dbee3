"""Merges the reports, tuning results or proofs of several ranks into one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.report import SEVERITIES, VERDICTS, Finding, Report
from fp16doctor.records.resolution import lineage
from fp16doctor.records.tuning import Proof, Tuning


def is_fault(outcome: Any) -> bool:
    """Whether this rank's outcome is a failure, whatever the other ranks find."""
    if isinstance(outcome, Report):
        return outcome.exit_status() == 1 or outcome.run.late_step is not None
    return isinstance(outcome, BaseException) or getattr(outcome, "failure", None) is not None


def merged(outcomes: Sequence[tuple[int, Any]], left_out: Sequence[int | None]) -> Any:
    """Merge the ranks' results. Raises the first rank's exception, unless another rank has found a fault.

    `outcomes` are results or exceptions, each with its rank. `left_out` are the ranks that gave neither.
    """
    ordered = sorted(outcomes, key=lambda pair: pair[0])
    results = [(rank, one) for rank, one in ordered if not isinstance(one, BaseException)]
    if len(results) < len(ordered) and not any(is_fault(one) for _, one in results):
        raise next(one for _, one in ordered if isinstance(one, BaseException))
    if isinstance(results[0][1], Proof):
        return _proof([one for _, one in results])
    if not isinstance(results[0][1], (Report, Tuning)):
        # The ranks run the same code, so the first speaks for all.
        return results[0][1]
    result = _report(results) if isinstance(results[0][1], Report) else _tuning([one for _, one in results])
    named = [f"Rank {rank}" if rank is not None else "A rank" for rank in left_out]
    caveats = [f"{one} was still waiting for the others when they stopped, and was not examined." for one in named]
    run = dataclasses.replace(
        result.run,
        ranks=len({rank for rank, _ in ordered} | set(left_out)),
        caveats=(*result.run.caveats, *dict.fromkeys(caveats)),
    )
    return dataclasses.replace(result, run=run)


def _report(reports: Sequence[tuple[int, Report]]) -> Report:
    """The report of the rank on which a fault began, plus the findings that arose on the other ranks."""
    first = min((report for _, report in reports), key=_where_it_began)
    seen: dict[tuple[Any, ...], list[tuple[int, Finding]]] = {}
    for rank, report in sorted(reports, key=lambda pair: pair[1] is not first):
        for finding in report.findings:
            # One rank's NaN reaches the others through their gradients, and they then report its effects.
            if report is first or not first.exit_status() or _is_placed(finding):
                seen.setdefault((finding.code, finding.module, finding.file, finding.line), []).append((rank, finding))
    findings = [_with_ranks(sightings, len(reports)) for sightings in seen.values()]
    return dataclasses.replace(first, findings=tuple(sorted(findings, key=lambda one: SEVERITIES.index(one.severity))))


def _where_it_began(report: Report) -> tuple[Any, ...]:
    """A sort key that puts first the report with the earliest error of the rank's own."""
    errors = [one for one in report.findings if one.severity == "error"][:1]
    began = (not _is_placed(errors[0]), errors[0].step) if errors else ()
    return not errors, *began, VERDICTS.index(report.verdict)


def _is_placed(finding: Finding) -> bool:
    """Whether it comes from this rank's own forward pass or from its comparison with FP32, and not from the loop."""
    return finding.line is not None and finding.phase != "optimizer" and not finding.code.startswith(("LP", "LS", "DT"))


def _with_ranks(sightings: Sequence[tuple[int, Finding]], total: int) -> Finding:
    finding, ranks = sightings[0][1], sorted({rank for rank, _ in sightings})
    if len(ranks) == total or finding.severity == "note":
        return finding
    message = f"{finding.message} Seen on rank {', '.join(map(str, ranks))}."
    return dataclasses.replace(finding, message=message, values=finding.values | {"ranks": ranks})


def _tuning(tunings: Sequence[Tuning]) -> Tuning:
    """Merge tuning results, so that whatever any rank needs in FP32 is in FP32 for all."""
    maps = [one.map for one in tunings if one.map is not None]
    if len(maps) < len(tunings):
        return next(one for one in tunings if one.map is None)
    most = max(tunings, key=lambda one: (one.fp32_flop_share, len(one.fp32_shares)))
    shares = {name: share for one in (*tunings, most) for name, share in one.fp32_shares.items()}
    share, whole = min(sum(shares.values()), 1.0), _union([one for one in (most.map, *maps) if one is not None])
    return dataclasses.replace(
        most,
        map=dataclasses.replace(whole, measured=whole.measured | {"fp32_flop_share": round(share, 4)}),
        fp32_flop_share=share,
        fp32_shares=shares,
        layers=tuple(dataclasses.replace(one, precision=_precision(whole.modules, one.name)) for one in most.layers),
        warnings=tuple(dict.fromkeys(warning for one in tunings for warning in one.warnings)),
        estimated_time=most.estimated_time if shares.keys() == most.fp32_shares.keys() else None,
    )


def _union(maps: Sequence[PrecisionMap]) -> PrecisionMap:
    """One map with every FP32 module, the strongest rescale factors and the lowest initial scale of these."""
    modules: dict[str, str] = {}
    # Each parent comes before its children.
    for name in sorted({name for one in maps for name in one.modules}):
        wanted = "fp32" if any(_precision(one.modules, name) == "fp32" for one in maps) else "fp16"
        if wanted != _precision(modules, name) or all(one.modules.get(name) == wanted for one in maps):
            modules[name] = wanted
    rescale: dict[str, dict[str, float]] = {}
    for name, factors in (pair for one in maps for pair in one.rescale.items()):
        for kind, factor in factors.items() if _precision(modules, name) != "fp32" else ():
            held = rescale.setdefault(name, {}).get(kind, 1.0)
            rescale[name][kind] = max(held, factor, key=lambda one: max(one, 1 / one))
    reasons = {
        name: reason
        for one in reversed(maps)
        for name, reason in one.reasons.items()
        if one.modules.get(name) == modules.get(name) and (name in rescale or name not in one.rescale)
    }
    return dataclasses.replace(
        maps[0],
        modules=modules,
        rescale=rescale,
        reasons=reasons,
        loss="fp32" if any(one.loss == "fp32" for one in maps) else maps[0].loss,
        scaler=min((one.scaler for one in maps), key=lambda scaler: scaler.init_scale),
    )


def _precision(modules: dict[str, str], name: str) -> str:
    return next((modules[owner] for owner in lineage(name) if owner in modules), "fp16")


def _proof(proofs: Sequence[Proof]) -> Proof:
    return Proof(
        min(one.steps for one in proofs),
        next(filter(None, (one.failure for one in proofs)), None),
        next(filter(None, (one.obstacle for one in proofs)), None),
        tuple(dict.fromkeys(warning for one in proofs for warning in one.warnings)),
        any(one.lacks_scaler for one in proofs),
    )
