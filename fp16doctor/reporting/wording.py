"""Phrases that the terminal, the HTML report and the model card share."""

import re
from collections import defaultdict
from pathlib import Path, PurePath

from fp16doctor.formats import FORMATS, FP16
from fp16doctor.records.export import Evidence, Export
from fp16doctor.records.installed import PACKAGE_FOLDERS
from fp16doctor.records.precision_map import LOSS, PrecisionMap
from fp16doctor.records.profile import Run
from fp16doctor.records.quantities import counted, number, percent, scale
from fp16doctor.records.report import SEVERITIES, Finding, Report
from fp16doctor.records.scaling import NO_FLOOR, ScalerSettings, ScaleWindow
from fp16doctor.records.tuning import Tuning

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_IN_BFLOAT16 = {
    "safe": "is safe on the failing batch; --dtype bf16 scans all. It needs a card from Ampere on.",
    "at-risk": "works on the failing batch, with a warning: see --dtype bf16.",
}
_MOST_PATHS = 4
CURVE_NAMES = {"fp32": "FP32", "fp16": "plain FP16", "map": "with the map"}


def printable(text: str) -> str:
    """Escape control characters, so that a name or a source line cannot send commands to the terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def module_label(name: str | None) -> str:
    return "(loss code)" if name is None or name == LOSS else name or "(whole model)"


def place_label(finding: Finding) -> str:
    """The name of a finding's module, or a label for the code outside any module."""
    return (
        "(training loop)" if finding.module is None and finding.phase == "optimizer" else module_label(finding.module)
    )


def short_path(file: str) -> str:
    """Shorten a path: a library's starts at its package's name, and the user's at the current folder."""
    parts = PurePath(file).parts
    for folder in PACKAGE_FOLDERS:
        if folder in parts:
            return str(PurePath(*parts[parts.index(folder) + 1 :]))
    return str(PurePath(file).relative_to(Path.cwd())) if PurePath(file).is_relative_to(Path.cwd()) else file


def circumstances(run: Run) -> str:
    """The line under a report's heading: the source, the steps, the mode, the numerics and the time."""
    mode = [f"{run.mode} mode"] if run.command in ("scan", "tune") else []
    if mode and run.dtype != "fp16":
        mode.append(FORMATS[run.dtype].name)
    ranks = [f"{run.ranks} ranks"] * (run.ranks > 1)
    return " · ".join([run.source, counted(run.steps, "step"), *ranks, *mode, run.numerics, f"{run.seconds:.1f} s"])


def tally(report: Report) -> str:
    """The count of findings by severity, such as "1 error, 2 warnings"."""
    counts = {severity: sum(finding.severity == severity for finding in report.findings) for severity in SEVERITIES}
    parts = [counted(count, severity) for severity, count in counts.items() if count] or ["no findings"]
    return ", ".join(parts + ([f"{report.ignored} ignored"] if report.ignored else []))


def window(scales: ScaleWindow) -> str:
    return f"{scale(scales.min)} to {scale(scales.max)} keep gradients faithful; start at {scale(scales.suggested)}."


def gradient_error(report: Report) -> str:
    error = f"differ from FP32's by {percent(report.gradient_error or 0.0)}"
    error += " at the best loss scale" if report.verdict == "needs-scale" else ""
    if report.noise_floor is None:
        return f"{error}."
    step = f"one {FORMATS[report.run.dtype].name} step"
    return f"{error}; moving each weight by {step} changes them by {percent(report.noise_floor)}."


def measurements(report: Report) -> list[tuple[str, str]]:
    """The label and the text of each measurement that the report has, such as its window of loss scales."""
    found = [("Loss scales", window(report.loss_scale))] if report.loss_scale else []
    if report.gradient_error is not None:
        found.append(("Gradients", gradient_error(report)))
    if report.output_error is not None:
        found.append(("Outputs", f"differ from FP32's by at most {percent(report.output_error)}."))
    if (generation := report.generation) is not None:
        agreement = f"agrees with FP32 on {percent(generation.agreement)} of {generation.tokens} tokens"
        found.append(("Generation", f"{agreement}; the KL divergence is {number(generation.kl_divergence)}."))
    if report.bfloat16 is not None:
        fails_too = f"is {report.bfloat16} on that batch too: see --dtype bf16."
        found.append(("bfloat16", _IN_BFLOAT16.get(report.bfloat16, fails_too)))
    return found


def time_estimate(tuning: Tuning) -> str | None:
    """Describe the map's estimated cost on a T4, with and without factors. None if there is no estimate."""
    if tuning.map is None or (estimate := tuning.estimated_time) is None:
        return None
    used = estimate.with_factors if tuning.map.rescale else estimate.fp32_entries
    sentence = f"for a T4: the products and casts take {used:.2f}× as long as with no map."
    if tuning.map.rescale:
        return f"{sentence} With FP32 entries alone it is {estimate.fp32_entries:.2f}×."
    return sentence + (f" With --rescale it could be {estimate.with_factors:.2f}×." if estimate.with_factors else "")


def cure_of(precision_map: PrecisionMap, name: str) -> str:
    """What the map does to one of its entries: its factors if it has any, and else its precision."""
    factors = [f"{kind} factor {scale(factor)}" for kind, factor in precision_map.rescale.get(name, {}).items()]
    return ", ".join(factors) or precision_map.modules.get(name, "fp32")


def scaler(settings: ScalerSettings) -> str:
    ceiling = f" and {scale(settings.max_scale)}" if settings.max_scale else " and no ceiling"
    floor = scale(settings.min_scale) if settings.min_scale > NO_FLOOR else "no floor"
    return (
        f"starts at {scale(settings.init_scale)}, ×{settings.growth_factor:g} after {settings.growth_interval:,} good "
        f"steps, ×{settings.backoff_factor:g} after {counted(settings.hysteresis, 'overflow')}, between "
        f"{floor}{ceiling}."
    )


def why_this_start(scales: ScaleWindow) -> str:
    """Describe a tuned map's window of loss scales, and why a scan may suggest another starting scale."""
    return (
        f"{scale(scales.min)} to {scale(scales.max)} keep gradients faithful under this map, on the batches of the "
        "search and the proof. The start leaves room on each side. A scan sees fewer batches, and may suggest another."
    )


def failure_details(tuning: Tuning) -> str:
    """The failure's text after its first sentence, which `tuning_summary` gives."""
    return (tuning.failure or "").removeprefix(tuning_summary(tuning)).strip()


def tuning_summary(tuning: Tuning) -> str:
    """The headline of `tune`: what stays in FP32 and how that was proved, or the first sentence of the failure."""
    if tuning.map is None:
        return "".join((tuning.failure or "").partition(". ")[:2]).strip()
    proof = "unseen batches" if tuning.proof_was_unseen else "the same batches again"
    proof += f", and by {counted(tuning.steps_run, 'step')} of the script itself" * bool(tuning.steps_run)
    reused = " (some reused from a stored study)" if tuning.reused_trials else ""
    if tuning.reused_trials >= len(tuning.history):
        reused = " (reused from a stored study)"
    effort = f"{counted(tuning.trials, 'trial')}{reused}, proved {'anew ' if reused else ''}on {proof}."
    rescaled = f"Rescale {counted(len(tuning.map.rescale), 'module')}. " if tuning.map.rescale else ""
    fp32_modules = sum(precision == "fp32" for precision in tuning.map.modules.values())
    parts = [counted(fp32_modules, "module")] * bool(fp32_modules) + ["the loss code"] * (tuning.map.loss == "fp32")
    if not parts:
        return f"{rescaled}Nothing needs FP32. {effort}"
    share = f"{percent(tuning.fp32_flop_share or 0.0)} of matrix FLOPs"
    return f"{rescaled}Keep {' and '.join(parts)} in FP32: {share}. {effort}"


def export_summary(export: Export) -> str:
    """The sentence that says how many tensors `export` has changed."""
    if not export.exponents:
        return "No tensor needed a factor."
    also = " and the config's eps" * bool(export.config)
    return f"Powers of two were folded into {counted(len(export.exponents), 'tensor')}{also}."


def factor_groups(export: Export) -> list[tuple[str, str]]:
    """Each factor with its tensors. Names that differ only in their numbers are given as one pattern."""
    groups = defaultdict[tuple[int, float, str], list[str]](list)
    for name, exponent in export.exponents.items():
        groups[exponent, export.offsets.get(name, 0.0), re.sub(r"\b\d+\b", "*", name)].append(name)
    settings = [(f"{old:g} → {new:g}", f"{name}, in the config") for name, (old, new) in export.config.items()]
    return settings + [
        (
            f"× 2^{exponent}" + (f" on {offset:g} + w" if offset else ""),
            f"{pattern} ({len(names)})" if names[1:] else names[0],
        )
        for (exponent, offset, pattern), names in groups.items()
    ]


def export_measurements(evidence: Evidence) -> list[tuple[str, str]]:
    """The label and the text of each measurement of the exported weights."""
    unseen = f", on {counted(evidence.calls, 'call')} that the solver did not see" if evidence.calls else ""
    headroom = FP16.largest / max(evidence.peak_after, 1.0)
    peaks = f"The largest value is {number(evidence.peak_after)}"
    peaks += f", and was {number(evidence.peak_before)}" if evidence.peak_before != evidence.peak_after else ""
    return [
        ("In FP32", f"{percent(evidence.fp32_error)} from the original's outputs{unseen}."),
        ("After .half()", f"{percent(evidence.half_error)} from the original in FP32, as loaded from the folder."),
        ("Headroom", f"{number(headroom)}×. {peaks}. FP16 ends at {number(FP16.largest)}."),
    ]


def loading_code(export: Export, out: str) -> str:
    """The code that loads the exported folder `out`, with a line for each of its parts."""
    lines = []
    for part, loader in export.loaders.items():
        folder = PurePath(out, part)
        plain = f"model.half().load_state_dict(safetensors.torch.load_file({str(folder / 'model.safetensors')!r}))"
        lines.append(plain if loader is None else f"{loader}.from_pretrained({str(folder)!r}).half()")
    return "\n".join(lines)


def held_back(paths: list[str]) -> str:
    """The line that says which of the script's changes to files were not made."""
    more = f" and {len(paths) - _MOST_PATHS} more" if len(paths) > _MOST_PATHS else ""
    return f"Held back, so your files are as they were: changes to {', '.join(paths[:_MOST_PATHS])}{more}."
