"""Runs a model's calls, and compares their outputs with the original's in FP32."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp16doctor.analysis.errors_from_fp32 import GradientErrors, against_spread
from fp16doctor.analysis.thresholds import FEW_VALUES, GROSS_ERROR, MASK_MAGNITUDE
from fp16doctor.errors import InputError, UserCodeError, user_code
from fp16doctor.export.calls import Call
from fp16doctor.export.trace import Trace
from fp16doctor.export.tracer import Tracer
from fp16doctor.export.weights import Fold, FoldedReads, Weights, replaced, stand_ins
from fp16doctor.export.widened import Place, WidenedPlaces
from fp16doctor.recording import outputs
from fp16doctor.recording.ops import OpInfo, OpRecorder
from fp16doctor.recording.outputs import OutputSamples
from fp16doctor.recording.state import ModelState
from fp16doctor.records.facts import output_name
from fp16doctor.replay.step_runner import StepRunner
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.random_draws import seed_everything
from fp16doctor.torch_support.tensors import narrow, widen
from fp16doctor.torch_support.trees import are_finite, measurable_in

_CHOICES = ("topk", "argmax", "argmin", "sort", "multinomial")

# Samples of each call's outputs, or None if they are not finite.
Outcomes = dict[Call, OutputSamples | None]


class Errors(NamedTuple):
    """How far the worst output is from the reference. All are infinite if any output is not finite."""

    # The norm of the difference over that of the reference, and over its spread, which is how a scan measures.
    relative: float = math.inf
    of_spread: float = math.inf
    # The median difference over the median size, which a few flipped choices do not move.
    typical: float = math.inf


class Trials:
    """A model's calls with their original FP32 outputs, and the ways to run them again: traced, folded or halved.

    Each call is seeded from its inputs, so that every run of it makes the same random draws.
    """

    def __init__(self, runner: StepRunner, model: nn.Module) -> None:
        self.model, self._runner, self._start = model, runner, ModelState(model.eval())
        self._reference: dict[Call, OutputSamples] = {}
        self._draws = _Draws(runner.tracker)

    @property
    def calls(self) -> list[Call]:
        return list(self._reference)

    def add(self, call: Call) -> None:
        """Run one more call on the original model in FP32, and keep its outputs as the reference."""
        # Picking tokens in generation does not count as a discrete choice of the model's.
        with self._in_fp32(), OpRecorder(self._runner.tracker) if call.kind == "generate()" else self._draws:
            samples = _sampled(call, self._made(call, self.model, widen))
        if samples is None:
            raise InputError(f"The outputs of {call.kind} are not finite in FP32 either, with the weights as loaded.")
        self._reference[call] = samples

    def rewind(self) -> None:
        """Undo what calls have done to the model's buffers and attributes."""
        self._start.restore()

    def changed_model(self) -> None:
        """Make the model's present state the one that `rewind` restores, after it has been changed on purpose."""
        self._start = ModelState(self.model)

    def widened_places(self) -> set[Place]:
        """Find the ops that the model's own code keeps in FP32, by running one call of each kind in FP16.

        Only dtypes matter here, so the weights are cheap stand-ins, and a call that raises is no error.
        """
        recorder = WidenedPlaces()
        self.rewind()
        with replaced(self.model, stand_ins(self.model)), recorder:
            for call in {call.kind: call for call in reversed(self.calls)}.values():
                with contextlib.suppress(UserCodeError):
                    self._made(call, self.model, narrow)
        return recorder.places

    def traced(self, call: Call, weights: Weights, widened: Container[Place]) -> Trace:
        """Trace one call in FP32. Its inputs and outputs must keep their true size."""
        tracer = Tracer(self.model, weights, widened)
        with self._in_fp32(), tracer.following():
            result = self._made(call, self.model, lambda tensor: tracer.as_input(widen(tensor)))
            tracer.pin(result, f"it is an output of {call.kind}")
        return tracer.trace

    def folded(self, fold: Fold, calls: Sequence[Call]) -> Outcomes:
        """Run the calls in FP32 as if the fold were applied. The weights are not changed."""
        self.rewind()
        with self._in_fp32(), FoldedReads(fold):
            return {call: _sampled(call, self._made(call, self.model, widen)) for call in calls}

    def halved(self, model: nn.Module) -> Outcomes:
        """Run all calls on `model`, which is in FP16."""
        with OpRecorder(self._runner.tracker):
            return {call: _sampled(call, self._made(call, model, narrow)) for call in self.calls}

    def errors(self, outcomes: Outcomes, calls: Sequence[Call]) -> Errors:
        """The errors of these calls' outputs against the reference, pooled over the calls."""
        whole, spread, pairs = GradientErrors(), GradientErrors(), defaultdict[str, list[Tensor]](list)
        for call in calls:
            got, wanted = outcomes[call], self._reference[call]
            if got is None or (not (norms := outputs.compare(got, wanted, _masks_in(wanted))) and wanted):
                return Errors()
            whole.add(GradientErrors({name: one.whole for name, one in norms.items()}))
            spread.add(GradientErrors(against_spread(norms)))
            for name in norms:
                pairs[name].append(torch.stack([got[name].values - wanted[name].values, wanted[name].values]).abs())
        medians = (torch.cat(parts, 1).nanmedian(1).values.tolist() for parts in pairs.values())
        typical = max((error / size if size else math.inf for error, size in medians), default=0.0)
        return Errors(whole.worst_output_error(), spread.worst_output_error(), typical)

    def judged(self, outcomes: Outcomes, calls: Sequence[Call]) -> float:
        """The error to hold against a tolerance.

        If rounding can flip a discrete choice, such as a router's, the median error counts, unless the whole error is
        gross.
        """
        errors = self.errors(outcomes, calls)
        may_be_flips = self._draws.saw_a_choice and errors.of_spread < GROSS_ERROR
        return min(errors.of_spread, errors.typical) if may_be_flips else errors.of_spread

    def _in_fp32(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as undo:
            undo.enter_context(undo.enter_context(self._runner.in_fp32())[1])
            return undo.pop_all()

    def _made(self, call: Call, model: nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
        seed_everything(int.from_bytes(call.fingerprint[:4]))
        with user_code(call.kind), contextlib.ExitStack() as undo:
            # Torch's fused Transformer layer would hide its ops.
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            return call(model, convert)


class _Draws(OpRecorder):
    """Notes whether the model makes a discrete choice. Like any OpRecorder, it also makes random draws in FP32."""

    saw_a_choice = False

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        self.saw_a_choice |= info.name in _CHOICES and args[0].is_floating_point()
        return self.run(op, info, args, kwargs)


def _sampled(call: Call, result: Any) -> OutputSamples | None:
    """Samples of a call's outputs, or None if they are not finite.

    An output with few values, such as a loss, can be near zero by chance, so it counts only if there is no larger one.
    """
    tensors = list(measurable_in(result))
    if not tensors and call.kind == "infer()":
        raise InputError("infer() must return floating-point tensors.")
    samples = {output_name(call.kind, at): outputs.sample_of(tensor) for at, tensor in enumerate(tensors)}
    large = {name: sample for name, sample in samples.items() if len(sample.values) > FEW_VALUES}
    return (large or samples) if are_finite(tensors) else None


def _masks_in(samples: OutputSamples) -> float:
    """The value below which an output counts as masked: far more negative than the largest output is positive."""
    highest = max((sample.values.max().item() for sample in samples.values()), default=0.0)
    return -max(MASK_MAGNITUDE * highest, MASK_MAGNITUDE**2)
