"""The command that each report ends with."""

import shlex
from typing import NamedTuple

from fp16doctor.formats import FORMATS
from fp16doctor.records.installed import is_installed
from fp16doctor.records.profile import Run
from fp16doctor.records.report import Finding, Report
from fp16doctor.records.timing import Bench
from fp16doctor.records.tuning import Tuning


class NextStep(NamedTuple):
    """Advice, and the command that follows it. Among several cures, `choices` has each command and its gain."""

    advice: str
    command: str | None
    choices: tuple[tuple[str, str], ...] = ()


_NOT_FOR_BENCH = ("--steps", "--seed", "--mode", "--dtype")
_INFERENCE = "--mode inference"
_GAINS = {
    "fp16doctor fix": "a patch of a few lines for the findings marked [*]",
    "fp16doctor export --out fp16-weights": "weights that work in plain FP16 anywhere, at full speed",
    "fp16doctor tune": "a map of the fewest modules to keep in FP32, with no edit to your code",
}


def next_step(report: Report, offers_fix: bool = True) -> NextStep:
    """What to do after a scan or a watch.

    A source patch or exported weights are offered before a map, since they work without fp16doctor.
    """
    step = NextStep(*_without_other_cures(report))
    first = next((one for one in report.findings if one.severity != "note"), None)
    is_fixable = offers_fix and report.map is None and first is not None and can_be_patched(first)
    offered = (is_fixable, report.run.can_export, step.command == "fp16doctor tune")
    choices = tuple(pair for pair, is_offered in zip(_GAINS.items(), offered, strict=True) if is_offered)
    if len(choices) > 1:
        return NextStep("Choose a cure. Start with:", choices[0][0], choices)
    return NextStep("Look for a patch to the lines marked [*]:", "fp16doctor fix") if is_fixable else step


def can_be_patched(finding: Finding) -> bool:
    """Whether `fix` has edits for the finding, and its line is not in an installed library."""
    return bool(finding.edits) and not is_installed(finding.file or "")


def _without_other_cures(report: Report) -> tuple[str, str | None]:
    """The next step, leaving `fix` and `export` aside."""
    if report.verdict == "inconclusive":
        return _after_no_step(report.run)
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
        return (
            "Measure whether FP16 pays here:",
            f"fp16doctor bench {_options(report.run, *_NOT_FOR_BENCH)}{shlex.quote(report.run.source)}",
        )
    if report.verdict == "needs-scale":
        return "Write a map with the right scaler settings:", "fp16doctor tune"
    return "Find the fewest modules to keep in FP32:", "fp16doctor tune"


def _after_no_step(run: Run) -> tuple[str, str]:
    """The next step for a script that took no training step."""
    # Only the scan knows that the script ended by itself, and so may be an evaluation. It says so in a caveat.
    # A map for training would be refused in inference mode.
    if run.map_file is None and any(_INFERENCE in caveat for caveat in run.caveats):
        return "If it only evaluates, scan its calls:", _scan_command(run, _INFERENCE)
    return "Check that the script reaches an optimizer step:", _plain_command(run)


def on_its_own(run: Run) -> tuple[str, str]:
    """The next step for a program that is cured in its source, and needs no map."""
    if run.script is None:
        return "To see the whole report:", _scan_command(run)
    if _amp_flag(run):
        return "Train it in FP16:", f"{_program(run)} run --amp {run.script}"
    return "It needs nothing else:", _plain_command(run)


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


def _plain_command(run: Run) -> str:
    """The command that runs the script without fp16doctor."""
    return f"{run.launcher or 'python'} {run.script}"


def _amp_flag(run: Run) -> str:
    return "--amp " if run.needs_amp and (run.mode, run.dtype) == ("autocast", "fp16") else ""


def _is_beyond_a_map(report: Report) -> bool:
    """Whether no map can help: the worst finding is about the loop (LP rules) or the FP32 comparison (RF rules)."""
    faults = [finding for finding in report.findings if finding.severity != "note"]
    return any(finding.phase == "optimizer" or finding.code.startswith(("LP", "RF")) for finding in faults[:1])


def _after_a_script(report: Report) -> tuple[str, str] | None:
    """The next step after a scan of a script, or None if it is the same as for a model file."""
    run = report.run
    if _is_beyond_a_map(report):
        return "Fix the lines above, then scan again:", _scan_command(run)
    if report.verdict != "safe":
        return None
    if report.map is not None:
        return how_to_use(run, run.map_file or "precision_map.json")
    if run.mode == "inference":
        longer = _scan_command(run, f"--steps {4 * run.steps}")
        return "There is nothing to cure. To compare more of its calls:", longer
    if _amp_flag(run):
        return "Train it in FP16:", f"{_program(run)} run --amp --catch {run.script}"
    return "Train it, with any later fault caught:", f"{_program(run)} run --catch {run.script}"


def _after_watch(report: Report) -> tuple[str, str | None]:
    if _is_beyond_a_map(report):
        return (
            "Fix the lines above, then watch again:",
            f"{_program(report.run)} watch {_options(report.run, '--script')}{report.run.script}",
        )
    if any(finding.severity != "note" for finding in report.findings):
        return "Fix the lines above, or find the fewest modules to keep in FP32:", "fp16doctor tune"
    return "For the checks that need FP32:", _scan_command(report.run)


def after_tuning(tuning: Tuning, path: str | None) -> tuple[str, str]:
    """The next step after `tune`. `path` is where the map was written, or None if it was only returned."""
    if tuning.map is None:
        return "See where it fails, and fix that line:", _scan_command(tuning.run)
    if path is None:
        return (
            'Keep it with result.save("precision_map.json"). In your own code:',
            "precision = fp16doctor.apply(model, result)",
        )
    advice, line = how_to_use(tuning.run, path)
    return f"{path} is written. {advice}", line


def after_refused_export(run: Run) -> tuple[str, str]:
    """The next step when no weights could be exported."""
    advice = "Scan it. Then `fp16doctor fix` patches the source, or `fp16doctor tune` keeps a part in FP32:"
    return advice, _scan_command(run, _INFERENCE)


def after_bench(bench: Bench) -> tuple[str, str | None]:
    """The next step after `bench`, which depends on the mode that it recommends."""
    mode, source = bench.recommendation.mode, _options(bench.run) + shlex.quote(bench.run.source)
    if mode == "fp32":
        return _after_fp32_won(bench, f"fp16doctor bench {source} {_map_option(bench.run)}".rstrip())
    if mode == "tf32":
        return "Before training:", 'torch.set_float32_matmul_precision("high")'
    if mode == "map":
        return "Train under the map that you gave:", f"precision = fp16doctor.apply(model, {bench.run.map_file!r})"
    option = {"bf16": " --dtype bf16", "autocast": ""}.get(mode, f" --mode {mode}")
    return "Check that it trains as FP32 does, and make its map:", f"fp16doctor tune {source}{option}"


def _after_fp32_won(bench: Bench, command: str) -> tuple[str, str | None]:
    """Suggest a larger batch, at which FP16 may pay, unless the time or the memory has already run out."""
    results = bench.results
    sizes = sorted({row.batch_size for row in results})
    if any(row.status == "out-of-time" for row in results):
        options = f"--batch-sizes {','.join(map(str, sizes))} --timeout {4 * bench.timeout:.0f}"
        return "The time ran out. Give it longer:", f"{command} {options}"
    largest = [row for row in results if row.batch_size == sizes[-1] and row.status != "unsupported"]
    if all(row.status == "out-of-memory" for row in largest):
        return "Change nothing. Larger batches run out of memory.", None
    return "Change nothing, or time larger batches:", f"{command} --batch-sizes {4 * sizes[-1]}"


def _options(run: Run, *left_out: str) -> str:
    """The user's options other than `left_out`, each with a space after it."""
    return "".join(f"{one} " for one in run.options if one.split()[0] not in left_out)


def _map_option(run: Run) -> str:
    """The user's --map with a space after it, or nothing."""
    return f"--map {shlex.quote(run.map_file)} " if run.map_file else ""


def _scan_command(run: Run, option: str = "") -> str:
    """The command that scans the run's target with the user's options.

    `option` takes the place of the user's value for that flag. The --steps of `watch` is always dropped: it counts
    optimizer steps, and would be too many for a scan.
    """
    left_out = option.split()[:1] + ["--steps"] * (run.command == "watch")
    options = f"{option} ".lstrip() + _options(run, *left_out) + _map_option(run)
    words = shlex.split(run.script) if run.script else [run.source]
    own = 2 if words[:1] == ["-m"] else 1
    target = shlex.join(words[:own])
    # The arguments are quoted already, apart from the placeholders for secrets.
    return f"{_program(run)} scan {options}{target}" + (
        f" --{run.script.removeprefix(target)}" if run.script and words[own:] else ""
    )
