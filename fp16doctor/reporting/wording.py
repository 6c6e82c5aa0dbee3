"""Phrases that the terminal and the HTML report share."""

import re
import shlex
from pathlib import PurePath

from fp16doctor.records.precision_map import LOSS
from fp16doctor.records.profile import Run
from fp16doctor.records.quantities import counted, percent, scale
from fp16doctor.records.report import SEVERITIES, Finding, Report
from fp16doctor.records.scaling import ScalerSettings, ScaleWindow
from fp16doctor.records.tuning import Tuning

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
CURVE_NAMES = {"fp32": "FP32", "fp16": "plain FP16", "map": "with the map"}


def printable(text: str) -> str:
    """A name or a source line must not be able to steer a terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def module_label(name: str | None) -> str:
    return "(loss code)" if name is None or name == LOSS else name or "(whole model)"


def place_label(finding: Finding) -> str:
    return (
        "(training loop)" if finding.module is None and finding.phase == "optimizer" else module_label(finding.module)
    )


def short_path(file: str) -> str:
    """A library's file, from its package's name on."""
    parts = PurePath(file).parts
    return str(PurePath(*parts[parts.index("site-packages") + 1 :])) if "site-packages" in parts else file


def circumstances(run: Run) -> str:
    mode = [f"{run.mode} mode"] if run.command in ("scan", "tune") else []
    return " · ".join([run.source, counted(run.steps, "step"), *mode, run.numerics, f"{run.seconds:.1f} s"])


def tally(report: Report) -> str:
    counts = {severity: sum(finding.severity == severity for finding in report.findings) for severity in SEVERITIES}
    parts = [counted(count, severity) for severity, count in counts.items() if count] or ["no findings"]
    return ", ".join(parts + ([f"{report.ignored} ignored"] if report.ignored else []))


def window(scales: ScaleWindow) -> str:
    return f"{scale(scales.min)} to {scale(scales.max)} keep gradients faithful; start at {scale(scales.suggested)}."


def gradient_error(report: Report) -> str:
    error = f"differ from FP32's by {percent(report.gradient_error or 0.0)}"
    if report.noise_floor is None:
        return f"{error}."
    return f"{error}; moving each weight by one FP16 step changes them by {percent(report.noise_floor)}."


def scaler(settings: ScalerSettings) -> str:
    ceiling = f" and {scale(settings.max_scale)}" if settings.max_scale else " and no ceiling"
    return (
        f"starts at {scale(settings.init_scale)}, ×{settings.growth_factor:g} after {settings.growth_interval:,} good "
        f"steps, ×{settings.backoff_factor:g} after {counted(settings.hysteresis, 'overflow')}, between "
        f"{scale(settings.min_scale)}{ceiling}."
    )


def tuning_summary(tuning: Tuning) -> str:
    if tuning.map is None:
        return tuning.failure or ""
    proof = "unseen batches" if tuning.proof_was_unseen else "the same batches, with new random draws"
    effort = f"{counted(tuning.trials, 'trial')}, proved on {proof}."
    fp32_modules = sum(precision == "fp32" for precision in tuning.map.modules.values())
    parts = [counted(fp32_modules, "module")] * bool(fp32_modules) + ["the loss code"] * (tuning.map.loss == "fp32")
    if not parts:
        return f"Nothing needs FP32. {effort}"
    return f"Keep {' and '.join(parts)} in FP32: {percent(tuning.fp32_flop_share or 0.0)} of matrix FLOPs. {effort}"


def next_step(report: Report) -> tuple[str, str | None]:
    """Advice, and the command that follows it."""
    if report.verdict == "inconclusive":
        return "Check that the script reaches an optimizer step.", None
    if report.verdict == "broken-in-fp32":
        return "Fix the line above, then scan again.", None
    if report.run.command == "watch":
        return _after_watch(report)
    if report.verdict == "safe" and report.run.script:
        return "Check the loop around the step:", f"fp16doctor watch {report.run.script}"
    if report.verdict == "safe":
        return "Measure whether FP16 pays here:", f"fp16doctor bench {shlex.quote(report.run.source)}"
    if report.verdict == "needs-scale":
        return "Write a map with the right scaler settings:", "fp16doctor tune"
    return "Find the fewest modules to keep in FP32:", "fp16doctor tune"


def how_to_use(run: Run, path: str) -> tuple[str, str]:
    """What to do with a map that has been written to `path`."""
    if run.script and run.mode == "autocast":
        return "Train under it:", f"fp16doctor run --map {shlex.quote(path)} --catch {run.script}"
    if run.source.startswith("hf:") and run.mode != "inference":
        return (
            "Before trainer.train():",
            f"from fp16doctor.integrations.transformers import attach; attach(trainer, {path!r})",
        )
    return "In your own code:", f"precision = fp16doctor.apply(model, {path!r})"


def _after_watch(report: Report) -> tuple[str, str | None]:
    faults = [finding for finding in report.findings if finding.severity != "note"]
    # No map cures a fault of the loop or of code beside the step, and none can be made without a capture.
    if any(finding.phase == "optimizer" or finding.code.startswith(("LP", "HW", "RF")) for finding in faults[:1]):
        return "Fix the lines above, then watch again:", f"fp16doctor watch {report.run.script}"
    if faults:
        return "Fix the lines above, or find the fewest modules to keep in FP32:", "fp16doctor tune"
    words = shlex.split(report.run.script or "")
    own = 2 if words[:1] == ["-m"] else 1
    return "For the checks that need FP32:", shlex.join(
        ["fp16doctor", "scan", *words[:own], *["--"] * bool(words[own:]), *words[own:]]
    )
