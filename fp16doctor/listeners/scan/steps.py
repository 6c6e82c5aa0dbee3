"""The training steps that a scan has taped, each with the weights and the results that it really had."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fp16doctor.identity import IdentitySet
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.listeners.capture.workloads import weights_that_move
from fp16doctor.listeners.scan.kept_weights import KeptWeights, Moment
from fp16doctor.recording import sketch
from fp16doctor.torch_support import private
from fp16doctor.torch_support.frames import Line
from fp16doctor.torch_support.full_precision import outside_autocast


@dataclass(eq=False)
class TapedStep:
    """One backward pass of the script. `loss` and `gradients` carry the loss `scale`."""

    number: int
    tape: Tape
    loss: float
    scale: float = 1.0
    # Whether computed values left torch on the way to the loss.
    has_escapes: bool = False
    # Whether the loop saw that the loss was not finite, and never called `backward`.
    was_dropped: bool = False
    moment: Moment | None = None
    # Whether `moment` has this step's own weights, and not an earlier one's.
    is_exact: bool = False
    # What the pass added to the gradients, if that was measured and is finite.
    gradients: sketch.Sketches = field(default_factory=dict)


class TapedSteps:
    """Holds the latest `most` steps and, if `keeps_weights`, a snapshot of each one's weights."""

    def __init__(self, most: int, keeps_weights: bool) -> None:
        self.latest: deque[TapedStep] = deque(maxlen=most)
        self.weights = KeptWeights()
        # The weights that have had a gradient.
        self.trained: IdentitySet[Tensor] = IdentitySet()
        # For each piece of code that ends in a backward pass, the step against which its tape is checked.
        self.witnesses: dict[frozenset[Line], TapedStep] = {}
        self._keeps_weights, self._has_failed = keeps_weights, False

    def add(self, step: TapedStep, backward: Callable[[], None]) -> None:
        """Keep the step with its weights, and run its backward pass."""
        witness = self.witnesses.get(step.tape.lines)
        is_finite = math.isfinite(step.loss)
        is_witness = witness is None or (is_finite and not witness.gradients)
        self.latest.append(step)
        self.keep_weights(step, is_witness or not (is_finite or self._has_failed))
        self._has_failed |= not is_finite
        weights = step.tape.trainable_by_name()
        before = _sketches(weights) if is_witness and self._keeps_weights else None
        if is_witness and not step.was_dropped:
            self.witnesses[step.tape.lines] = step
        backward()
        self.note_trained(step)
        if before is not None:
            added = {name: after - before.get(name, 0.0) for name, after in _sketches(weights).items()}
            with private.without_modes():
                step.gradients = added if sketch.are_finite(added) else {}

    def note_trained(self, step: TapedStep) -> None:
        """Add to `trained` the step's weights that have a gradient, or all trainable ones if it was dropped."""
        with private.without_modes():
            weights = step.tape.trainable_by_name().values()
            self.trained |= IdentitySet(one for one in weights if one.grad is not None or step.was_dropped)

    def assume_trained(self, step: TapedStep) -> None:
        """Like `note_trained`, long after the backward pass, when the script may have cleared the gradients.

        If the step's weights are all unknown, as a later fold's are, those that it could train are added.
        """
        self.note_trained(step)
        if not any(one in self.trained for one in step.tape.reached_weights):
            self.trained |= IdentitySet(one for one in step.tape.reached_weights if one.requires_grad)

    def keep_weights(self, step: TapedStep, must_be_exact: bool) -> None:
        """Snapshot the current weights as the step's `moment`."""
        if self._keeps_weights:
            with private.without_modes():
                weights = [weight for model in step.tape.models for weight in weights_that_move(model)]
            step.moment, step.is_exact = self.weights.keep(
                [*weights, *step.tape.trainable_by_name().values()], must_be_exact
            )

    def go_to(self, tape: Tape) -> None:
        """Load the weights that were kept for this tape's step."""
        for step in (*self.latest, *self.witnesses.values()):
            if step.tape is tape and step.moment is not None:
                self.weights.go_to(step.moment)


def _sketches(weights: dict[str, Any]) -> sketch.Sketches:
    with private.without_modes(), outside_autocast():
        return sketch.of_gradients(weights)
