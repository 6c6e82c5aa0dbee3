"""What `fix` prints: the outcome, each fault with its cure, the diff, the proof, and what to run next."""

from rich.console import Group, RenderableType

from fp16doctor.analysis.thresholds import FP32_UNCHANGED
from fp16doctor.records.fixing import Cure, Fix, Outcome
from fp16doctor.records.quantities import counted, percent
from fp16doctor.records.report import Finding, Report
from fp16doctor.reporting import next_steps, wording
from fp16doctor.reporting.terminal.parts import BLANK, COLOURS, indented, labelled, next_command, text, unbroken

_OUTCOME_COLOURS = {Outcome.CURED: "green", Outcome.NOTHING_TO_DO: "green", Outcome.NO_PATCH: "red"}
_LINE_STYLES = {"+++": "bold", "---": "bold", "@@": "cyan", "+": "green", "-": "red"}
_MOST_LEFT = 4


def above_the_diff(fix: Fix) -> RenderableType:
    """The outcome, and each cured finding with its edit."""
    label = text(f"{fix.outcome} ", f"bold {_OUTCOME_COLOURS.get(fix.outcome, 'yellow')}")
    run = fix.before.run
    circumstances = [run.source, counted(fix.after.run.steps, "step"), f"{run.mode} mode", run.numerics]
    parts = [labelled(label, text(_summary(fix), "bold"))]
    parts.append(text(" · ".join([*circumstances, *[counted(fix.trials, "trial")] * bool(fix.trials)]), "dim"))
    return Group(*parts, *(part for cure in fix.cures for part in (BLANK, _cure(cure))))


def coloured(diff: bytes) -> RenderableType:
    """A unified diff in colour, with its lines unwrapped so that it can be copied."""
    lines = diff.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n").split("\n")
    styles = (next((style for start, style in _LINE_STYLES.items() if one.startswith(start)), "") for one in lines)
    return Group(BLANK, *(unbroken(line, style) for line, style in zip(lines, styles, strict=True)))


def below_the_diff(fix: Fix, is_written: bool, root: str) -> RenderableType:
    """The verdicts before and after, the faults left, and the next step. The diff's paths start from `root`."""
    rows = []
    if fix.cures:
        rows += [("Before", _verdict(fix.before)), ("After", _verdict(fix.after)), ("In FP32", _in_fp32(fix))]
    if root != ".":
        rows.append(("Paths", f"start from {root}"))
    left = list({(one.code, one.file, one.line): one for one in fix.after.findings if one.severity != "note"}.values())
    rows += [("Left", _left(one)) for one in left[:_MOST_LEFT]]
    if fix.obstacle and left:
        rows.append(("Why", f"No further patch, since {fix.obstacle}."))
    table = [labelled(text(f"{label:<7}", "bold"), text(words)) for label, words in rows]
    return Group(*([BLANK, *table] if table else []), BLANK, next_command(*_next_step(fix, is_written)))


def _summary(fix: Fix) -> str:
    files = ", ".join(wording.short_path(file) for file in fix.files)
    return {
        Outcome.NOTHING_TO_DO: fix.before.headline,
        Outcome.CURED: f"With this patch to {files}, {_in_lower_case(fix.after.headline)}",
        Outcome.UPSTREAM: f"The cure lies in an installed library, which is never written to: {files}.",
        Outcome.PARTLY_CURED: "This patch cures some faults, and the program still fails. It is not written.",
        Outcome.NOT_REPEATED: "What the scan found did not happen again, so no patch can be proved. Seed the script.",
        Outcome.NO_PATCH: "No edit was proved to cure it." if fix.trials else f"No edit applies. {fix.before.headline}",
    }[fix.outcome]


def _in_lower_case(sentence: str) -> str:
    return sentence if sentence.startswith("FP") else sentence[:1].lower() + sentence[1:]


def _cure(cure: Cure) -> RenderableType:
    finding = cure.finding
    title = text(finding.code, f"bold {COLOURS[finding.severity]}") + text(f"  {finding.title}  ", "bold")
    reason = labelled(text("Edit:", "green"), text(cure.reason), indent=2)
    return Group(title + text(_place(finding), "blue"), indented(text(finding.message)), reason)


def _place(finding: Finding) -> str:
    return f"{wording.short_path(finding.file)}:{finding.line}" if finding.file else wording.place_label(finding)


def _left(finding: Finding) -> str:
    return f"{finding.code} at {_place(finding)}: {finding.title}. {finding.fix}"


def _verdict(report: Report) -> str:
    """A scan's verdict as a sentence, with its first fault and its error against FP32 where it has them."""
    errors = {"gradients": report.gradient_error, "outputs": report.output_error}
    measured = [f"{name} are {percent(error)} off FP32's" for name, error in errors.items() if error is not None]
    if not report.findings or (first := report.findings[0]).severity == "note":
        return "; ".join([report.verdict, *measured]) + "."
    if not measured and first.values.get("error"):
        measured = [f"results are {percent(first.values['error'])} off FP32's"]
    return "; ".join([report.verdict, first.title, *measured]) + "."


def _in_fp32(fix: Fix) -> str:
    if fix.changes_the_loop:
        return "the loop itself was wrong, so training may differ from before."
    if fix.fp32_change is None:
        return "the edits do nothing. That was not measured, as the program's steps could not be repeated."
    if fix.fp32_change <= FP32_UNCHANGED:
        return "the results are as before."
    return f"the results change by {fix.fp32_change * 100:.2g}%."


def _next_step(fix: Fix, is_written: bool) -> tuple[str, str | None]:
    if fix.outcome is Outcome.CURED and not is_written:
        return "Write it:", "fp16doctor fix --apply"
    if fix.outcome is Outcome.UPSTREAM:
        return "Send the patch upstream. Until it lands, a precision map cures your own run:", "fp16doctor tune"
    if is_written:
        advice, command = next_steps.on_its_own(fix.after.run)
        return f"The patch is written. {advice}", command
    return next_steps.next_step(fix.after, offers_fix=False)[:2]
