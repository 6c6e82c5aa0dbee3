"""Checks that the weights stay finite and move, and that the schedule did not run out on skipped steps."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from fp16doctor.analysis.schedule import missed_schedule
from fp16doctor.analysis.thresholds import FEWEST_SETTLED_STEPS
from fp16doctor.identity import IdentityDict
from fp16doctor.records.profile import Signal, Site
from fp16doctor.torch_support.tensors import has_values, weights_of


def total_of(weights: Sequence[Tensor]) -> float:
    """The FP64 sum of all values, as a cheap test that weights have changed or are finite. Takes one device sync."""
    sums = [weight.detach().sum(dtype=torch.float64) for weight in weights if has_values(weight)]
    return float(torch.stack([one.to(sums[0].device) for one in sums]).sum()) if sums else 0.0


class UpdateProbe:
    """Detects weights that never move, and a learning-rate schedule that is spent on skipped steps."""

    def __init__(self) -> None:
        self.scheduler_line: Site | None = None
        # For each optimizer and step, its largest learning rate and whether the step was taken.
        self._rates: IdentityDict[Optimizer, list[tuple[float, bool]]] = IdentityDict()
        self._first_totals: tuple[float, float] | None = None
        self._step_line = Site()

    def offered(self, optimizer: Optimizer, models_weights: Sequence[Tensor], site: Site) -> None:
        """Note a step that is about to be attempted. A scaler may still skip it."""
        rate = max((float(group.get("lr") or 0.0) for group in optimizer.param_groups), default=0.0)
        self._rates.setdefault(optimizer, []).append((rate, False))
        if self._first_totals is None:
            self._first_totals, self._step_line = self._totals(models_weights), site

    def taken(self, optimizer: Optimizer) -> None:
        """Note that the optimizer's latest step was not skipped."""
        if steps := self._rates.get(optimizer):
            steps[-1] = steps[-1][0], True

    def signals(self, models_weights: Sequence[Tensor]) -> list[Signal]:
        found = []
        for optimizer, steps in self._rates.items():
            planned = max((float(group.get("initial_lr") or 0.0) for group in optimizer.param_groups), default=0.0)
            if (values := missed_schedule(steps, planned)) is not None:
                found.append(Signal("schedule-missed", self.scheduler_line or self._step_line, values, "optimizer"))
        return found + self._never_moved(models_weights)

    def _first_optimizers_weights(self) -> list[Tensor]:
        return weights_of(next(iter(self._rates)))

    def _totals(self, models_weights: Sequence[Tensor]) -> tuple[float, float]:
        return total_of(_trainable(models_weights)), total_of(self._first_optimizers_weights())

    def _never_moved(self, models_weights: Sequence[Tensor]) -> list[Signal]:
        count = sum(was_taken and rate > 0 for steps in self._rates.values() for rate, was_taken in steps)
        if self._first_totals is None or count < FEWEST_SETTLED_STEPS or not _trainable(models_weights):
            return []
        of_model, of_optimizer = (
            now == first for now, first in zip(self._totals(models_weights), self._first_totals, strict=True)
        )
        # The optimizer may hold master copies, which should reach the model, or an input, which need not.
        shapes = [one.shape for one in _trainable(models_weights)]
        holds_copies = [one.shape for one in self._first_optimizers_weights()] == shapes
        is_stuck = of_model and (of_optimizer or holds_copies)
        return [Signal("weights-stuck", self._step_line, {"steps": count}, "optimizer")] if is_stuck else []


def _trainable(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if weight.requires_grad]
