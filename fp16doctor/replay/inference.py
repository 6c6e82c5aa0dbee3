"""Runs steps that have no gradients, in which only the model's outputs are judged."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.analysis.errors_from_fp32 import GradientErrors
from fp16doctor.errors import InputError
from fp16doctor.formats import HALF
from fp16doctor.recording.outputs import OutputSampler, OutputSamples
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Generation
from fp16doctor.replay import generation
from fp16doctor.replay.batches import fresh
from fp16doctor.replay.step import StepSnapshot
from fp16doctor.replay.step_runner import StepRunner
from fp16doctor.runtime import roles
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import narrow
from fp16doctor.torch_support.trees import map_tensors, measurable_in

# Generating costs a forward pass a token, so only one batch in this many does.
_GENERATION_INTERVAL = 4


class _OutermostCalls:
    """Hooks that narrow the arguments of each call that comes from outside the model."""

    def __init__(self) -> None:
        self._depth = 0

    def enter(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        return map_tensors(functools.partial(narrow, dtype=HALF.dtype), (args, kwargs)) if self._depth == 1 else None

    def leave(self, *_: Any) -> None:
        self._depth -= 1


class InferenceRunner(StepRunner):
    """A StepRunner for inference.

    Its "loss" only says whether the outputs are finite, so that other code can treat it as a training step.
    """

    has_gradients = False
    _results: OutputSamples = {}  # noqa: RUF012 (it is replaced, and never changed)
    _logits: Tensor | None = None
    _summary = torch.zeros(())

    def loss(self, batch: Any) -> Tensor:
        return self._infer(batch, None)

    def outputs(self) -> OutputSamples:
        return self._results

    def errors_from(self, snapshot: StepSnapshot, scale: float = 1.0) -> GradientErrors | None:
        return super().errors_from(snapshot) if self._summary.isfinite() else None

    def generation_from(self, snapshot: StepSnapshot) -> Generation | None:
        return (
            None
            if self._logits is None or snapshot.generated is None
            else generation.compare(self._logits, snapshot.generated[1])
        )

    @contextlib.contextmanager
    def _enforcing(self, precision_map: PrecisionMap) -> Iterator[Enforcement]:
        """Enforce the map. A plain scan casts only the model's own inputs, as the caller of `model.half()` does."""
        with super()._enforcing(precision_map) as enforcement, contextlib.ExitStack() as undo:
            calls = _OutermostCalls()
            for module in enforcement.names if self.is_plain and precision_map.mode == "inference" else ():
                roles.assign(module, None)
                if not isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(module.register_forward_pre_hook(calls.enter, with_kwargs=True))
                    undo.enter_context(module.register_forward_hook(calls.leave, always_call=True))
            yield enforcement

    def _rewind(self, snapshot: StepSnapshot, precision_map: PrecisionMap | None) -> Callable[[], Tensor]:
        snapshot.state.restore()
        batch, self._logits = fresh(snapshot.batch), None
        if precision_map is None or precision_map.loss == "fp32":
            return functools.partial(self._infer, batch, snapshot)
        # As the caller of a halved model does. It is inside the step, so that an input that overflows is seen.
        return lambda: self._infer(map_tensors(functools.partial(narrow, dtype=HALF.dtype), batch), snapshot)

    def _infer(self, batch: Any, snapshot: StepSnapshot | None) -> Tensor:
        generates = snapshot is not None and snapshot.step % _GENERATION_INTERVAL == 0
        prompts = generation.prompts_in(self.model, batch) if generates else None
        infer = self.workload.infer or self.workload.loss
        results = list(measurable_in(infer(self.model, batch)))
        if not results:
            raise InputError(f"{'infer' if self.workload.infer else 'loss'}() must return floating-point tensors.")
        # A loss alone says little, so the model's own outputs count too.
        inner = {} if self.workload.infer else super().outputs()
        if prompts is not None and snapshot is not None:
            results.append(self._generated(prompts, snapshot))
        sampler = OutputSampler(self.tracker)
        sampler.add("", results)
        self._results = {
            name.replace("(output", "(output of the call"): sample for name, sample in inner.items()
        } | sampler.samples
        # A logit of -inf may be meant.
        self._summary = torch.stack([result.amax().float().to(results[0].device) for result in results]).sum()
        return self._summary

    def _generated(self, prompts: dict[str, Tensor], snapshot: StepSnapshot) -> Tensor:
        """Generate, and give the logits without their common offset, which would hide errors.

        The first run of a snapshot is FP32's, and fixes the tokens that later runs follow.
        """
        tokens, self._logits = generation.generate(
            self.model, prompts, None if snapshot.generated is None else snapshot.generated[0]
        )
        with private.without_modes():
            snapshot.generated = snapshot.generated or (tokens, self._logits.cpu())
            return self._logits - self._logits.nan_to_num(neginf=0.0).mean(-1, keepdim=True)
