"""Timings → one recommendation, and why FP16 does not pay where it does not."""

import dataclasses
import itertools
from collections.abc import Sequence

from fp16doctor.records.timing import FP16_MODES, Facts, Recommendation, Timing

# However steady the timings, a smaller gain is not worth a change of precision.
_LEAST_GAIN = 0.03
# One timing says nothing of the noise, so assume a lot.
_ASSUMED_SPREAD = 0.25
# A step whose time grows this little with its batch is waiting on kernel launches, not on arithmetic.
_LAUNCH_BOUND = 0.1
_LOADING_BOUND = 0.3
# Tensor cores are several times faster than FP32; units that only convert are not.
_FAST_MATMUL = 0.8
_NAMES = {
    "tf32": "TF32",
    "bf16": "bfloat16",
    "autocast": "FP16 autocast",
    "map": "FP16 autocast with the map",
    "master": "FP16 with master weights",
    "memory-efficient": "memory-efficient FP16",
}


def compare(row: Timing, baseline: Timing) -> str:
    """Gives "faster", "slower", or "tie" for a difference within the noise."""
    mine, theirs = row.step_ms or 0.0, baseline.step_ms or 0.0
    noise = max(_spread(row) + _spread(baseline), _LEAST_GAIN * theirs)
    return "tie" if abs(mine - theirs) <= noise else "faster" if mine < theirs else "slower"


def _spread(row: Timing) -> float:
    if row.spread_ms is not None:
        return row.spread_ms
    return _ASSUMED_SPREAD * (row.step_ms or 0.0) if row.repeats == 1 else 0.0


def recommend(results: Sequence[Timing], facts: Facts) -> Recommendation:
    """The simplest mode that is clearly faster than FP32, or else FP32, with the reasons."""
    found = _best(results, facts)
    return dataclasses.replace(found, passed_over=_why_not_the_fastest(results, facts, found.mode))


def _why_not_the_fastest(results: Sequence[Timing], facts: Facts, chosen: str) -> str | None:
    fastest = max(results, key=lambda row: row.samples_per_second or 0.0, default=None)
    if fastest is None or not fastest.step_ms or fastest.mode == chosen:
        return None
    rival = next(
        (row for row in results if row.mode == chosen and row.batch_size == fastest.batch_size and row.step_ms), None
    )
    if not fastest.finite or (facts.wrong_answers and fastest.mode in FP16_MODES):
        why = "its results are wrong"
    elif fastest.mode == "autocast" and any(row.mode == "map" for row in results):
        why = "it runs without the map"
    elif rival is not None and compare(fastest, rival) == "tie":
        why = f"its lead over {chosen} is within the noise, and {chosen} asks less of you"
    else:
        why = "it is not clearly ahead of fp32 at the largest batch size that both were timed at"
    return f"The fastest row is {fastest.mode} at batch size {fastest.batch_size}, but {why}."


def _best(results: Sequence[Timing], facts: Facts) -> Recommendation:
    usable = [
        row for row in results if row.step_ms and row.finite and not (facts.wrong_answers and row.mode in FP16_MODES)
    ]
    # A map is given because plain autocast is not safe.
    if any(row.mode == "map" for row in results):
        usable = [row for row in usable if row.mode != "autocast"]
    fp32 = {row.batch_size: row for row in usable if row.mode == "fp32"}
    shared = [row for row in usable if row.mode != "fp32" and row.batch_size in fp32]
    rivals = _winners(shared, fp32)
    reasons = _reasons(results, facts, fp32, pays=any(row.mode in FP16_MODES for row in rivals))
    if not rivals:
        return _without_winner(results, usable, shared, fp32, reasons)
    fastest = min(rivals, key=lambda row: row.step_ms or 0.0)
    # Results are in order of how little each mode asks of the user, so a tie goes to the simplest.
    best = next(row for row in rivals if compare(row, fastest) == "tie")
    first = best.batch_size
    for row in sorted(
        (row for row in shared if row.mode == best.mode and row.batch_size < first), key=lambda row: -row.batch_size
    ):
        if compare(row, fp32[row.batch_size]) != "faster":
            break
        first = row.batch_size
    speedup = (fp32[best.batch_size].step_ms or 0.0) / (best.step_ms or 1.0)
    summary = f"Use {_NAMES[best.mode]} from batch size {first}: {speedup:.2f}× FP32's speed at {best.batch_size}."
    return Recommendation(best.mode, summary, first, speedup, reasons)


def _winners(rows: list[Timing], fp32: dict[int, Timing]) -> list[Timing]:
    """The rows that clearly beat FP32 at the largest size where any does, unless they fall behind at a larger one."""
    behind = [row for row in rows if (row.step_ms or 0.0) >= (fp32[row.batch_size].step_ms or 0.0)]
    faster = [
        row
        for row in rows
        if compare(row, fp32[row.batch_size]) == "faster"
        and not any(slower.mode == row.mode and slower.batch_size > row.batch_size for slower in behind)
    ]
    largest = max((row.batch_size for row in faster), default=None)
    return [row for row in faster if row.batch_size == largest]


def _without_winner(
    results: Sequence[Timing],
    usable: list[Timing],
    shared: list[Timing],
    fp32: dict[int, Timing],
    reasons: tuple[str, ...],
) -> Recommendation:
    too_large = {row.batch_size for row in results if row.mode == "fp32" and row.status == "out-of-memory"}
    if not fp32 and (fitting := [row for row in usable if row.batch_size in too_large]):
        best = max(fitting, key=lambda row: row.samples_per_second or 0.0)
        summary = f"Use {_NAMES[best.mode]}: FP32 runs out of memory at every batch size tried."
        return Recommendation(best.mode, summary, best.batch_size, None, reasons)
    halves = [row for row in shared if row.mode in FP16_MODES]
    if not halves:
        return Recommendation("fp32", "Stay in FP32: no FP16 mode gave a usable timing.", reasons=reasons)
    best = min(halves, key=lambda row: (-row.batch_size, row.step_ms or 0.0))
    ratio = (best.step_ms or 0.0) / (fp32[best.batch_size].step_ms or 1.0)
    how = "ties with it" if compare(best, fp32[best.batch_size]) == "tie" else f"takes {ratio:.2f}× as long"
    return Recommendation(
        "fp32", f"Stay in FP32: the best FP16 mode {how} at batch size {best.batch_size}.", reasons=reasons
    )


def _reasons(results: Sequence[Timing], facts: Facts, fp32: dict[int, Timing], pays: bool) -> tuple[str, ...]:
    reasons = [f"FP16 is not safe on this device: {answer}." for answer in facts.wrong_answers] + list(
        facts.build_problems
    )
    slow_units = facts.matmul_ratio > _FAST_MATMUL if facts.matmul_ratio else bool(facts.no_fast_fp16)
    if slow_units and not pays:
        measured = (
            f": a large FP16 product takes {facts.matmul_ratio:.1f}× as long as in FP32" if facts.matmul_ratio else ""
        )
        reasons.append(f"{facts.no_fast_fp16 or 'This device has no fast FP16'}{measured}.")
    if not slow_units:
        reasons += _small_batch_reasons(results, fp32, pays)
        reasons += [
            f"{layer.module}: {layer.dimension} is {layer.size}, no multiple of 8. Pad it to {layer.pad_to}."
            for layer in facts.misaligned
        ]
    if (facts.loading_share or 0.0) > _LOADING_BOUND:
        reasons.append(f"Making a batch takes {facts.loading_share:.0%} of a step, and no precision speeds that up.")
    if broken := [row.mode for row in results if not row.finite or row.status == "failed"]:
        reasons.append(
            f"The step failed or was non-finite in: {', '.join(dict.fromkeys(broken))}. Run scan and tune first."
        )
    return tuple(reasons)


def _small_batch_reasons(results: Sequence[Timing], fp32: dict[int, Timing], pays: bool) -> list[str]:
    sizes = sorted(fp32)
    flat = [
        (small, large)
        for small, large in itertools.pairwise(sizes)
        if (fp32[large].step_ms or 0.0) / (fp32[small].step_ms or 1.0) - 1 < _LAUNCH_BOUND * (large / small - 1)
    ]
    if flat:
        small, large = flat[-1]
        growth = (fp32[large].step_ms or 0.0) / (fp32[small].step_ms or 1.0)
        return [f"Small batches are launch-bound: {large} samples take only {growth:.1f}× as long as {small}."]
    timed = any(row.step_ms and row.mode in FP16_MODES for row in results)
    return (
        ["The device has fast FP16, but these batches are too small to repay the casts."] if timed and not pays else []
    )
