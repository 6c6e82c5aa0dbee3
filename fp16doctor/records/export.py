"""The result of `export`: what it changed and measured, or why it wrote nothing."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from fp16doctor.records.files import plain
from fp16doctor.records.profile import Run, Site

SCHEMA = 1


@dataclass(frozen=True)
class Obstacle:
    """Why no weights were written.

    `value` is the op whose result cannot be scaled down, and `pin` is the op that fixes that result's scale.
    """

    reason: str
    value: Site | None = None
    pin: Site | None = None


@dataclass(frozen=True)
class Evidence:
    """How the new weights compare with the original's FP32 run, on calls that the solver did not see."""

    calls: int
    # Relative errors of the worst output: with the factors in FP32, and after saving, loading and `.half()`.
    fp32_error: float
    half_error: float
    # The largest value that is held in FP16, without the factors and with them.
    peak_before: float
    peak_after: float


@dataclass(frozen=True)
class Export:
    """The result of `export`. It has either `evidence` or an `obstacle`."""

    run: Run
    # For each tensor that was changed, the power of two that multiplies it.
    exponents: dict[str, int] = field(default_factory=dict)
    # For a gain that the code uses as `c + w`, that c. The factor then multiplies the sum.
    offsets: dict[str, float] = field(default_factory=dict)
    # Each eps that was changed in the config, with its old value and its new one.
    config: dict[str, tuple[float, float]] = field(default_factory=dict)
    evidence: Evidence | None = None
    obstacle: Obstacle | None = None
    # For each subfolder, or "" for the folder itself: the class whose `from_pretrained` reads it, if there is one.
    loaders: dict[str, str | None] = field(default_factory=dict)
    # The original's name on the Hub.
    base_model: str | None = None
    # The run's caveats that the model card repeats: those that are about the weights and name no file.
    limits: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = plain({"schema": SCHEMA, **dataclasses.asdict(self)})
        if self.obstacle is not None:
            sites = {"value": self.obstacle.value, "pin": self.obstacle.pin}
            data["obstacle"] |= {name: site and site._asdict() for name, site in sites.items()}
        return data
