"""The edits that `fix` can make, and its result."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from fp16doctor.records.report import Finding, Report

# The edits that a rule may name, each with its description for the manual.
EDITS = {
    "widen": "compute the expression in FP32",
    "narrow": "cast an FP32 operand to the dtype of what it meets",
    "scale-first": "scale an operand before a product or a sum, and not the result after it",
    "raise-eps": "raise an eps to one that FP16 can hold",
    "finfo-mask": "take a mask's constant from torch.finfo",
    "use-logits": "use the form of a loss that takes logits",
    "scale-gradient": "multiply what a custom backward returns by the incoming gradient",
    "fp32-weights": "leave weights in FP32",
    "add-scaler": "train through a GradScaler",
    "one-scaler": "make the GradScaler once",
    "larger-scale": "start the GradScaler at a larger scale",
    "scale-loss": "send the loss backward through scaler.scale",
    "unscale-first": "call unscale_ once, before the gradients are used",
    "scaler-step": "step the optimizer through the scaler",
    "update-scaler": "call scaler.update() after every step, taken or not",
    "hold-schedule": "step the scheduler only when the optimizer has stepped",
    "fresh-casts": "keep autocast from reusing its FP16 copies of old weights",
    "no-nan-check": "switch off anomaly detection's check for NaN",
}


class Cure(NamedTuple):
    """A finding, and a sentence that says what the patch does about it."""

    finding: Finding
    reason: str


class Outcome(enum.StrEnum):
    """How `fix` ended."""

    NOTHING_TO_DO = "nothing to do"
    CURED = "cured"
    UPSTREAM = "cured upstream"
    PARTLY_CURED = "partly cured"
    NO_PATCH = "no patch"
    NOT_REPEATED = "not repeated"


@dataclass(frozen=True)
class Fix:
    """The result of `fix`. `after` is the scan of the patched program, or `before` if there is no patch."""

    outcome: Outcome
    before: Report
    after: Report
    # How many patched programs were scanned.
    trials: int = 0
    cures: tuple[Cure, ...] = ()
    # Each changed file's bytes, before and after, by its real path.
    files: dict[str, tuple[bytes, bytes]] = field(default_factory=dict)
    # The relative change of the FP32 results. None if the two programs could not be compared.
    fp32_change: float | None = None
    changes_the_loop: bool = False
    # Why the last candidate patch for the remaining fault was rejected.
    obstacle: str | None = None
