"""What `tune` found."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp16doctor.records.files import plain
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import ModuleProfile, Run
from fp16doctor.records.scaling import ScaleWindow

SCHEMA = 1


@dataclass(frozen=True)
class TrialRow:
    """One set of FP32 modules that was tried, and how it did."""

    number: int
    # "search", or "proof" on batches that the search has not seen.
    stage: str
    fp32: tuple[str, ...]
    fp32_flop_share: float
    passed: bool
    failure: str | None
    rescale: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class TimeEstimate:
    """The time of a map's products and casts on a T4, relative to plain FP16. It is computed, and not measured."""

    fp32_entries: float
    # None if no factor could replace an entry.
    with_factors: float | None


@dataclass(frozen=True)
class Curve:
    """One training run of `--verify`: "fp32", "fp16" or "map"."""

    name: str
    losses: tuple[float, ...]
    skipped_steps: int
    exception: str | None = None

    @property
    def final_loss(self) -> float | None:
        """The mean of the last ten losses, or None if no step finished."""
        last = self.losses[-10:]
        return sum(last) / len(last) if last else None


class Proof(NamedTuple):
    """The outcome of running the user's script itself under a tuned map."""

    steps: int
    # How the script fails under the map, or why it could not be run under it.
    failure: str | None = None
    obstacle: str | None = None
    # Other faults of the script, which no map can cure.
    warnings: tuple[str, ...] = ()
    # Whether gradients flushed for want of a GradScaler, which `--amp` supplies.
    lacks_scaler: bool = False


@dataclass(frozen=True)
class Tuning:
    """The map, the trials that led to it, and what `--verify` measured."""

    # None if nothing passed; `failure` then says why.
    map: PrecisionMap | None
    failure: str | None
    history: tuple[TrialRow, ...]
    fp32_flop_share: float | None
    loss_scale: ScaleWindow | None
    layers: tuple[ModuleProfile, ...]
    run: Run
    warnings: tuple[str, ...] = ()
    curves: tuple[Curve, ...] = ()
    # False if the batches ran out, so that the proof had to use some of the search's.
    proof_was_unseen: bool = True
    # How many of the history's rows came from a stored study. The proof is always run again.
    reused_trials: int = 0
    estimated_time: TimeEstimate | None = None
    # How many steps the script itself took under the map, after the search.
    steps_run: int = 0
    # What each part in FP32 adds to `fp32_flop_share`.
    fp32_shares: dict[str, float] = field(default_factory=dict)

    def after(self, proof: Proof) -> "Tuning":
        """A copy updated with the script's own run under the map. If the script failed, the copy has no map."""
        if proof.failure is not None:
            failure = (
                f"The script still fails under the best map. It meets {proof.failure} That map passed on the recorded "
                "steps, so the cause is in the loop, in code that reads a dtype or a number, or in the weights as "
                "they move."
            )
            return dataclasses.replace(self, map=None, failure=failure)
        if proof.obstacle is not None:
            warning = f"The map is not proved by running the script. {proof.obstacle}"
            return dataclasses.replace(self, warnings=(*self.warnings, warning))
        return dataclasses.replace(self, steps_run=proof.steps, warnings=(*self.warnings, *proof.warnings))

    @property
    def trials(self) -> int:
        """How many different maps were run on the model."""
        return len({(row.fp32, str(row.rescale)) for row in self.history})

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = plain(
            {
                "schema": SCHEMA,
                "map": self.map.to_dict() if self.map else None,
                "failure": self.failure,
                "trials": self.trials,
                "steps_run": self.steps_run,
                "reused_trials": self.reused_trials,
                "estimated_time": dataclasses.asdict(self.estimated_time) if self.estimated_time else None,
                "fp32_flop_share": self.fp32_flop_share,
                "loss_scale": self.loss_scale.to_dict() if self.loss_scale else None,
                "warnings": self.warnings,
                "history": [dataclasses.asdict(row) for row in self.history],
                "verify": {curve.name: vars(curve) | {"final_loss": curve.final_loss} for curve in self.curves} or None,
                "run": dataclasses.asdict(self.run),
            }
        )
        return data
