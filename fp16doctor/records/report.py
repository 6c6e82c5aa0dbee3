"""The verdict on a run, and the findings behind it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from fp16doctor.formats import judging
from fp16doctor.records.files import plain
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Generation, ModuleProfile, Run, Signal
from fp16doctor.records.scaling import ScaleWindow

SCHEMA = 1
# Both run from worst to mildest.
SEVERITIES = ("error", "warning", "note")
VERDICTS = ("inconclusive", "broken-in-fp32", "broken", "needs-scale", "at-risk", "safe")


@dataclass(frozen=True)
class Finding:
    """A rule's message and fix for one place. `module` is None in the loss code, and `values` has the measurements."""

    code: str
    name: str
    title: str
    severity: str
    phase: str
    op: str | None
    module: str | None
    file: str | None
    line: int | None
    source: str | None
    message: str
    fix: str
    step: int
    values: dict[str, Any] = field(default_factory=dict)
    # The names of the source edits that `fix` can try for this finding.
    edits: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """The result of a scan or a watch. The findings are ordered worst first, and a cause before its effects."""

    verdict: str
    findings: tuple[Finding, ...]
    loss_scale: ScaleWindow | None
    modules: tuple[ModuleProfile, ...]
    run: Run
    ignored: int = 0
    gradient_error: float | None = None
    map: PrecisionMap | None = None
    noise_floor: float | None = None
    # The verdict as a sentence.
    headline: str = ""
    output_error: float | None = None
    generation: Generation | None = None
    # If FP16 is broken, the verdict on its failing batch in bfloat16.
    bfloat16: str | None = None
    # The loss scale that the scaler starts from, if there is one.
    starting_scale: float | None = None
    # The overflows and the peaks, if they are all that is wrong with a model file. `tune` can start from them.
    evidence: tuple[Signal, ...] = ()

    def exit_status(self, fail_on: str = "error") -> int:
        """The command's exit status: 3 if inconclusive, 1 if a finding is as severe as `fail_on`, and else 0."""
        if self.verdict == "inconclusive":
            return 3
        failing = SEVERITIES[: SEVERITIES.index(fail_on) + 1]
        return int(any(finding.severity in failing for finding in self.findings))

    def to_dict(self) -> dict[str, Any]:
        with judging(self.run.dtype):
            modules = [_module_dict(module) for module in self.modules]
        data: dict[str, Any] = plain(
            {
                "schema": SCHEMA,
                "verdict": self.verdict,
                "headline": self.headline,
                "findings": [dataclasses.asdict(finding) for finding in self.findings],
                "ignored": self.ignored,
                "loss_scale": self.loss_scale.to_dict() if self.loss_scale else None,
                "gradient_error": self.gradient_error,
                "noise_floor": self.noise_floor,
                "output_error": self.output_error,
                "generation": dataclasses.asdict(self.generation) if self.generation else None,
                "bfloat16": self.bfloat16,
                "run": dataclasses.asdict(self.run),
                "modules": modules,
            }
        )
        return data


def _module_dict(module: ModuleProfile) -> dict[str, Any]:
    ranges = ("activation", "gradient", "weight_gradient")
    return vars(module) | {name: getattr(module, name).to_dict() for name in ranges}
