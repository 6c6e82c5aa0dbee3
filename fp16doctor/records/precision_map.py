"""Which modules run in FP32, and how the loss is scaled."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from fp16doctor.errors import InputError
from fp16doctor.records.files import StrPath, write_json
from fp16doctor.records.scaling import NO_FLOOR, ScalerSettings

# The newest file format. A map that needs nothing from it is written as schema 1, which every release reads.
SCHEMA = 2
MODES = ("autocast", "master", "memory-efficient", "inference")
# The key for the loss code among module names. No module's name starts with a dot.
LOSS = ".loss"


def default_loss(mode: str) -> str:
    """The precision of the loss code in a map that does not set one."""
    return "fp16" if mode in ("autocast", "inference") else "fp32"


@dataclass(frozen=True)
class PrecisionMap:
    """Which modules run in FP32, and how the loss is scaled. docs/map.md has the file format.

    Attributes:
        mode: "autocast", or "master", "memory-efficient" or "inference", in which the weights are stored in FP16.
        loss: "fp16" or "fp32", for the code outside any module. The default depends on the mode.
        modules: "fp16" or "fp32" by module name or pattern. A module that is not listed follows its parent.
        scaler: Where the loss scale starts, and how it moves.
        reasons: For each entry, why it is there. They have no effect.
        measured: What `tune` measured under this map. It has no effect.
        rescale: By module name or pattern, powers of two for its "output" or its "gradient".
        dtype: "fp16" or "bf16": the format that everything marked "fp16" runs in.
    """

    mode: str = "autocast"
    loss: str = ""
    modules: dict[str, str] = field(default_factory=dict)
    scaler: ScalerSettings = field(default_factory=ScalerSettings)
    reasons: dict[str, str] = field(default_factory=dict)
    measured: dict[str, Any] = field(default_factory=dict)
    rescale: dict[str, dict[str, float]] = field(default_factory=dict)
    dtype: str = "fp16"

    def __post_init__(self) -> None:
        if self.dtype != "fp16" and self.mode in ("master", "memory-efficient"):
            raise InputError(f"Mode {self.mode!r} is for FP16. For {self.dtype}, use autocast or inference.")
        if not self.loss:
            object.__setattr__(self, "loss", default_loss(self.mode))

    @property
    def half_weights(self) -> bool:
        return self.mode != "autocast"

    @property
    def scales_loss(self) -> bool:
        """Whether the loss needs scaling. Bfloat16 has FP32's range, and inference has no gradients."""
        return self.dtype == "fp16" and self.mode != "inference"

    def to_dict(self) -> dict[str, Any]:
        """The map as its file holds it, under the lowest schema that can express it."""
        settings = dataclasses.asdict(self.scaler).items()
        scaler = {key: _tidy(value) for key, value in settings if value not in (None, NO_FLOOR)}
        notes = {key: value for key, value in (("reasons", self.reasons), ("measured", self.measured)) if value}
        rescale = {
            name: {kind: _tidy(factor) for kind, factor in factors.items()} for name, factors in self.rescale.items()
        }
        new = ({"dtype": self.dtype} if self.dtype != "fp16" else {}) | ({"rescale": rescale} if rescale else {})
        return {
            "schema": SCHEMA if new or self.mode == "inference" else 1,
            "mode": self.mode,
            "loss": self.loss,
            "modules": dict(self.modules),
            **new,
            "scaler": scaler,
            **notes,
        }

    def save(self, path: StrPath) -> None:
        write_json(path, self.to_dict())

    def __str__(self) -> str:
        lines = [f"{self.mode} mode, loss code in {self.loss}, initial scale {self.scaler.init_scale:g}"]
        lines += [f"  {precision}  {name or '(root)'}" for name, precision in self.modules.items()]
        lines += [
            f"  {kind} factor {factor:g}  {name or '(root)'}"
            for name, factors in self.rescale.items()
            for kind, factor in factors.items()
        ]
        return "\n".join(lines)


def _tidy(number: float) -> float:
    """A whole number as an int, so that the file shows 65536 and not 65536.0."""
    return int(number) if float(number).is_integer() and number < 2**53 else number
