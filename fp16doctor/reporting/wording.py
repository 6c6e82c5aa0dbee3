"""Phrases that the terminal and the HTML report share."""

import re
import shlex
from pathlib import Path, PurePath

from fp16doctor.formats import FORMATS
from fp16doctor.records.precision_map import LOSS, PrecisionMap
from fp16doctor.records.profile import Run
from fp16doctor.records.quantities import counted, number, percent, scale
from fp16doctor.records.report import SEVERITIES, Finding, Report
from fp16doctor.records.scaling import NO_FLOOR, ScalerSettings, ScaleWindow
from fp16doctor.records.timing import Bench
from fp16doctor.records.tuning import Tuning

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_IN_BFLOAT16 = {
    "safe": "is safe on the same batches. It needs a card from Ampere on.",
    "at-risk": "works on the same batches, with a warning: see --dtype bf16.",
}
_MOST_PATHS = 4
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
    """A library's file from its package's name on, and the user's from the current folder."""
    parts = PurePath(file).parts
    if "site-packages" in parts:
        return str(PurePath(*parts[parts.index("site-packages") + 1 :]))
    return str(PurePath(file).relative_to(Path.cwd())) if PurePath(file).is_relative_to(Path.cwd()) else file


def circumstances(run: Run) -> str:
    mode = (
        [f"{run.mode} mode", *[FORMATS[run.dtype].name] * (run.dtype != "fp16")]
        if run.command in ("scan", "tune")
        else []
    )
    ranks = [f"{run.ranks} ranks"] * (run.ranks > 1)
    return " · ".join([run.source, counted(run.steps, "step"), *ranks, *mode, run.numerics, f"{run.seconds:.1f} s"])


def tally(report: Report) -> str:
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
    """Each under the label that it has wherever it is shown."""
    found = [("Loss scales", window(report.loss_scale))] if report.loss_scale else []
    if report.gradient_error is not None:
        found.append(("Gradients", gradient_error(report)))
    if report.output_error is not None:
        found.append(("Outputs", f"differ from FP32's by at most {percent(report.output_error)}."))
    if (generation := report.generation) is not None:
        agreement = f"agrees with FP32 on {percent(generation.agreement)} of {generation.tokens} tokens"
        found.append(("Generation", f"{agreement}; the KL divergence is {number(generation.kl_divergence)}."))
    if report.bfloat16 is not None:
        found.append(("bfloat16", _IN_BFLOAT16.get(report.bfloat16, f"is {report.bfloat16} too: see --dtype bf16.")))
    return found


def time_estimate(tuning: Tuning) -> str | None:
    if tuning.map is None or (estimate := tuning.estimated_time) is None:
        return None
    used = estimate.with_factors if tuning.map.rescale else estimate.fp32_entries
    sentence = f"for a T4: the products and casts take {used:.2f}× as long as with no map."
    if tuning.map.rescale:
        return f"{sentence} With FP32 entries alone it is {estimate.fp32_entries:.2f}×."
    return sentence + (f" With --rescale it could be {estimate.with_factors:.2f}×." if estimate.with_factors else "")


def cure_of(precision_map: PrecisionMap, name: str) -> str:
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
    """A scan suggests a scale by the same rule, from other measurements."""
    return (
        f"{scale(scales.min)} to {scale(scales.max)} keep gradients faithful under this map, on the batches of the "
        "search and the proof. The start leaves room on each side. A scan sees fewer batches, and may suggest another."
    )


def failure_details(tuning: Tuning) -> str:
    """All but the first sentence, which is the summary."""
    return (tuning.failure or "").removeprefix(tuning_summary(tuning)).strip()


def tuning_summary(tuning: Tuning) -> str:
    if tuning.map is None:
        return "".join((tuning.failure or "").partition(". ")[:2]).strip()
    proof = "unseen batches" if tuning.proof_was_unseen else "the same batches again"
    proof += f", and by {counted(tuning.steps_run, 'step')} of the script itself" * bool(tuning.steps_run)
    reused = (
        " (reused from a stored study)"
        if tuning.reused_trials >= len(tuning.history)
        else " (some reused from a stored study)"
        if tuning.reused_trials
        else ""
    )
    effort = f"{counted(tuning.trials, 'trial')}{reused}, proved {'anew ' if reused else ''}on {proof}."
    rescaled = f"Rescale {counted(len(tuning.map.rescale), 'module')}. " if tuning.map.rescale else ""
    fp32_modules = sum(precision == "fp32" for precision in tuning.map.modules.values())
    parts = [counted(fp32_modules, "module")] * bool(fp32_modules) + ["the loss code"] * (tuning.map.loss == "fp32")
    if not parts:
        return f"{rescaled}Nothing needs FP32. {effort}"
    share = f"{percent(tuning.fp32_flop_share or 0.0)} of matrix FLOPs"
    return f"{rescaled}Keep {' and '.join(parts)} in FP32: {share}. {effort}"


def held_back(paths: list[str]) -> str:
    """The line that says which of the script's changes to files were not made."""
    more = f" and {len(paths) - _MOST_PATHS} more" if len(paths) > _MOST_PATHS else ""
    return f"Held back, so your files are as they were: changes to {', '.join(paths[:_MOST_PATHS])}{more}."


def next_step(report: Report, offers_fix: bool = True) -> tuple[str, str | None]:
    """Advice, and the command that follows it."""
    if report.verdict == "inconclusive":
        return "Check that the script reaches an optimizer step:", f"python {report.run.script}"
    if report.verdict == "broken-in-fp32":
        return "Fix the line above, then scan again:", _scan_command(report.run)
    if report.run.command == "watch":
        return _after_watch(report)
    if report.run.script and (step := _after_a_script(report)) is not None:
        return step
    if report.verdict == "safe" and report.run.mode == "inference":
        line = (
            "fp16doctor.apply(model, precision_map)"
            if report.map
            else f"model.to(torch.{FORMATS[report.run.dtype].dtype_name}).eval()"
        )
        return "There is nothing to cure. After loading the model:", line
    if report.verdict == "safe":
        return "Measure whether FP16 pays here:", f"fp16doctor bench {shlex.quote(report.run.source)}"
    if report.verdict == "needs-scale":
        return "Write a map with the right scaler settings:", "fp16doctor tune"
    return "Find the fewest modules to keep in FP32:", "fp16doctor tune"


def on_its_own(run: Run) -> tuple[str, str]:
    """How to go on with a program that is cured in its source."""
    if run.script is None:
        return "To see the whole report:", _scan_command(run)
    if _amp_flag(run):
        return "Train it in FP16:", f"{_program(run)} run --amp {run.script}"
    return "It needs nothing else:", f"{run.launcher or 'python'} {run.script}"


def how_to_use(run: Run, path: str) -> tuple[str, str]:
    """What to do with a map that has been written to `path`."""
    if run.mode == "inference" and run.script:
        return "Run under it:", f"{_program(run)} run --map {shlex.quote(path)} {run.script}"
    if run.mode == "inference":
        return "After loading the model:", f"fp16doctor.apply(model, {path!r})"
    if run.script and run.mode == "autocast":
        return "Train under it:", f"{_program(run)} run {_amp_flag(run)}--map {shlex.quote(path)} --catch {run.script}"
    if run.source.startswith("hf:"):
        return (
            "Before trainer.train():",
            f"from fp16doctor.integrations.transformers import attach; attach(trainer, {path!r})",
        )
    return "In your own code:", f"precision = fp16doctor.apply(model, {path!r})"


def _program(run: Run) -> str:
    return f"{run.launcher} -m fp16doctor" if run.launcher else "fp16doctor"


def _amp_flag(run: Run) -> str:
    return "--amp " if run.needs_amp and (run.mode, run.dtype) == ("autocast", "fp16") else ""


def _is_beyond_a_map(report: Report) -> bool:
    """No map cures a fault of the loop or of code beside the step, and none can be made without a capture."""
    faults = [finding for finding in report.findings if finding.severity != "note"]
    return any(finding.phase == "optimizer" or finding.code.startswith(("LP", "RF")) for finding in faults[:1])


def _after_a_script(report: Report) -> tuple[str, str] | None:
    run = report.run
    if _is_beyond_a_map(report):
        return "Fix the lines above, then scan again:", _scan_command(run)
    if report.verdict != "safe":
        return None
    if report.map is not None:
        return how_to_use(run, run.map_file or "precision_map.json")
    if run.mode == "inference":
        return "There is nothing to cure. To compare more of its calls:", _scan_command(
            run, f"--steps {4 * run.steps} "
        )
    if _amp_flag(run):
        return "Train it in FP16:", f"{_program(run)} run --amp --catch {run.script}"
    return "Train it, with any later fault caught:", f"{_program(run)} run --catch {run.script}"


def _after_watch(report: Report) -> tuple[str, str | None]:
    if _is_beyond_a_map(report):
        return "Fix the lines above, then watch again:", f"{_program(report.run)} watch {report.run.script}"
    if any(finding.severity != "note" for finding in report.findings):
        return "Fix the lines above, or find the fewest modules to keep in FP32:", "fp16doctor tune"
    return "For the checks that need FP32:", _scan_command(report.run)


def after_tuning(tuning: Tuning, path: str | None) -> tuple[str, str]:
    if tuning.map is None:
        return "See where it fails, and fix that line:", _scan_command(tuning.run)
    if path is None:
        return (
            'Keep it with result.save("precision_map.json"). In your own code:',
            "precision = fp16doctor.apply(model, result)",
        )
    advice, line = how_to_use(tuning.run, path)
    return f"{path} is written. {advice}", line


def after_bench(bench: Bench) -> tuple[str, str]:
    mode, source = bench.recommendation.mode, shlex.quote(bench.run.source)
    if mode == "fp32":
        return (
            "Change nothing, or time larger batches:",
            f"fp16doctor bench {source} --batch-sizes {4 * max(row.batch_size for row in bench.results)}",
        )
    if mode == "tf32":
        return "Before training:", 'torch.set_float32_matmul_precision("high")'
    if mode == "map":
        return "Train under the map that you gave:", "precision = fp16doctor.apply(model, precision_map)"
    option = {"bf16": " --dtype bf16", "autocast": ""}.get(mode, f" --mode {mode}")
    return "Check that it trains as FP32 does, and make its map:", f"fp16doctor tune {source}{option}"


def _scan_command(run: Run, options: str = "") -> str:
    words = shlex.split(run.script) if run.script else [run.source]
    own = 2 if words[:1] == ["-m"] else 1
    target = shlex.join(words[:own])
    # The arguments are quoted already, apart from the placeholders for secrets.
    return f"{_program(run)} scan {options}{target}" + (
        f" --{run.script.removeprefix(target)}" if run.script and words[own:] else ""
    )
