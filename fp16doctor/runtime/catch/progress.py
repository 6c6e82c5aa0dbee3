"""What catch remembers from step to step."""

from dataclasses import dataclass, field
from typing import Any

from fp16doctor.runtime.catch.promotion import Promotion


@dataclass
class Progress:
    """Catch's promotions and counters, which are saved with the scaler's state."""

    promotions: list[Promotion] = field(default_factory=list)
    # Steps before this one are traced.
    record_until: int = 0
    bad_in_a_row: int = 0
    last_overflow: int | None = None
    # Where to put the scale back, if the overflows since turn out to have had another cause.
    scale_before: float | None = None
    # The modules that the latest traced step starved.
    starved: tuple[str, ...] = ()

    def to_stored(self) -> dict[str, Any]:
        """As plain data. The keys are part of runtime state format 1, whatever the attributes are called."""
        return {
            "promotions": [{"step": one.step, "module": one.module, "reason": one.reason} for one in self.promotions],
            "record_until": self.record_until,
            "bad_in_a_row": self.bad_in_a_row,
            "last_overflow": self.last_overflow,
            "scale_before": self.scale_before,
            "starved": self.starved,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Progress":
        """Undo `to_stored`."""
        return cls(
            promotions=[Promotion(one["step"], one["module"], one["reason"]) for one in stored["promotions"]],
            record_until=stored["record_until"],
            bad_in_a_row=stored["bad_in_a_row"],
            last_overflow=stored["last_overflow"],
            scale_before=stored["scale_before"],
            starved=tuple(stored["starved"]),
        )
