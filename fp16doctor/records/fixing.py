"""Records of `fix`: what its probes observe in a program, and its result."""

import enum
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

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


PACKAGE_FOLDERS = ("site-packages", "dist-packages")


def is_installed(file: str) -> bool:
    """Whether the file belongs to an installed library or to Python. One installed with `pip -e` is the user's."""
    return Path(file).is_relative_to(sysconfig.get_path("stdlib")) or not set(PACKAGE_FOLDERS).isdisjoint(
        Path(file).parts
    )


class Kind(enum.Enum):
    """What an expression's value is."""

    HALF = "a 16-bit tensor"
    FLOAT = "a wider floating-point tensor"
    TENSOR = "any other tensor"
    NUMBER = "a Python number"
    DTYPE = "a torch.dtype"
    LAYER = "one of torch's own modules, with no children"
    MODULE = "any other module"
    FUNCTION = "a Python function from outside torch"
    OPTIMIZER = "an optimizer"
    SCALER = "a GradScaler"
    OTHER = "anything else"


class Line(NamedTuple):
    """A line of a file, counted from 1."""

    file: str
    number: int


@dataclass
class Seen:
    """What a probe observed of one expression, over all the times that it ran."""

    kinds: set[Kind] = field(default_factory=set)
    # The ATen ops that it ran itself, without those of its operands.
    ops: set[str] = field(default_factory=set)
    under_autocast: bool = False
    # The lines that its function was called from, innermost first.
    callers: tuple[Line, ...] = ()
    # The remaining fields describe the expression's latest value.
    type_name: str = ""
    number: float | None = None
    is_zero_dim: bool = False
    # For a module: the names of its own parameters, and whether it has no children.
    weights: tuple[str, ...] = ()
    is_leaf: bool = False
    # A module with a 16-bit parameter at any depth, or a trainable 16-bit leaf tensor.
    has_half_weights: bool = False


class Product(NamedTuple):
    """A line on which a forward pass computed a matrix product, and whether one of torch's layers did it."""

    line: Line
    is_in_a_layer: bool
    is_half: bool


@dataclass
class Observation:
    """What the probes observed in one FP16 run: each expression by its probe's number, and the matrix products."""

    values: dict[int, Seen] = field(default_factory=dict)
    products: set[Product] = field(default_factory=set)


@dataclass(frozen=True)
class Fp32Results:
    """Samples of a few FP32 steps, as NumPy arrays by name. A step's gradients are in one array."""

    arrays: dict[str, Any]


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
