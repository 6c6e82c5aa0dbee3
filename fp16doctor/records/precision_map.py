"""Which modules run in FP32, and how the loss is scaled."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from fp16doctor.records.files import StrPath, write_json
from fp16doctor.records.scaling import ScalerSettings

SCHEMA = 1
MODES = ("autocast", "master", "memory-efficient")
# Stands for the loss code where module names are keys. No module's name has a dot at the front.
LOSS = ".loss"


def default_loss(mode: str) -> str:
    return "fp16" if mode == "autocast" else "fp32"


@dataclass(frozen=True)
class PrecisionMap:
    """Which modules run in FP32, and how the loss is scaled. docs/map.md has the file format.

    Attributes:
        mode: "autocast", or "master" or "memory-efficient", in which the weights are stored in FP16.
        loss: "fp16" or "fp32", for the code outside any module. The default depends on the mode.
        modules: "fp16" or "fp32" by module name or pattern. A module that is not listed follows its parent.
        scaler: Where the loss scale starts, and how it moves.
        reasons: For each entry, why it is there. They have no effect.
        measured: What `tune` measured under this map. It has no effect.
    """

    mode: str = "autocast"
    loss: str = ""
    modules: dict[str, str] = field(default_factory=dict)
    scaler: ScalerSettings = field(default_factory=ScalerSettings)
    reasons: dict[str, str] = field(default_factory=dict)
    measured: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.loss:
            object.__setattr__(self, "loss", default_loss(self.mode))

    @property
    def half_weights(self) -> bool:
        return self.mode != "autocast"

    def to_dict(self) -> dict[str, Any]:
        scaler = {key: _tidy(value) for key, value in dataclasses.asdict(self.scaler).items() if value is not None}
        notes = {key: value for key, value in (("reasons", self.reasons), ("measured", self.measured)) if value}
        return {
            "schema": SCHEMA,
            "mode": self.mode,
            "loss": self.loss,
            "modules": dict(self.modules),
            "scaler": scaler,
            **notes,
        }

    def save(self, path: StrPath) -> None:
        write_json(path, self.to_dict())

    def __str__(self) -> str:
        lines = [f"{self.mode} mode, loss code in {self.loss}, initial scale {self.scaler.init_scale:g}"]
        lines += [f"  {precision}  {name or '(root)'}" for name, precision in self.modules.items()]
        return "\n".join(lines)


def _tidy(number: float) -> float:
    return int(number) if float(number).is_integer() and number < 2**53 else number
