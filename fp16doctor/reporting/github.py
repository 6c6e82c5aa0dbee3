"""Findings as GitHub Actions annotations."""

from fp16doctor.records.report import Finding, Report
from fp16doctor.reporting.wording import place_label, printable

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def annotations(report: Report) -> list[str]:
    """The lines to print in a workflow: one for each finding and each caveat, and then the verdict."""
    caveats = (f"::notice title=fp16doctor::{_data(caveat)}" for caveat in report.run.caveats)
    return [*map(_annotation, report.findings), *caveats, f"fp16doctor: {report.verdict}"]


def _annotation(finding: Finding) -> str:
    properties = {"file": finding.file, "line": finding.line, "title": f"{finding.code} {finding.title}"}
    listed = ",".join(f"{key}={_property(str(value))}" for key, value in properties.items() if value is not None)
    text = f"{place_label(finding)}: {finding.message}\nFix: {finding.fix}"
    return f"::{_LEVELS[finding.severity]} {listed}::{_data(text)}"


def _data(text: str) -> str:
    """Escape a workflow command's message."""
    return printable(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def _property(text: str) -> str:
    """Escape the value of a workflow command's property."""
    return _data(text).replace(":", "%3A").replace(",", "%2C")
