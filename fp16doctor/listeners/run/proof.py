"""The last proof of a map: the script itself takes some steps under it, through the code that `run` uses."""

import warnings
from typing import Any, NoReturn

import torch

from fp16doctor.analysis.exceptions import one_line
from fp16doctor.identity import IdentitySet
from fp16doctor.launch.script import Script
from fp16doctor.listeners.counting import StepCounter
from fp16doctor.listeners.run.precision import is_trainable
from fp16doctor.listeners.run.runner import put_under
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.request import Request
from fp16doctor.records.tuning import Proof
from fp16doctor.torch_support.trees import measurable_in, tensors_in

# With this many blocks opened for each backward pass that is wanted, the loop is dropping its steps as non-finite.
_MOST_BLOCKS_A_STEP = 64


class ProofListener:
    """Runs the steps that `tune` captured, and stops at the first loss that is not finite."""

    def __init__(self, script: Script, request: Request, found: PrecisionMap, amp: bool) -> None:
        self._script, self._request, self._map, self._amp = script, request, found, amp
        self._result = Proof(steps=0)
        self._models: IdentitySet[torch.nn.Module] = IdentitySet()
        self._blocks_since_backward = self._steps_at_backward = 0
        # Whether the latest call of a model was one to train it.
        self._is_training = False
        # Whether the step has taken scaled gradients with `autograd.grad`.
        self._has_scaled_a_loss = self._has_scaled_slopes = False

    def listen(self, loop: Loop) -> None:
        self._loop, self._counter = loop, StepCounter(loop)
        loop.hold(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*FP16 will be slower")
        # Ahead of the listeners of `run`, so that these hear of the script's own calls.
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.Block, self._on_block)
        loop.on(events.Scale, self._on_scale)
        loop.on(events.Grad, self._on_grad)
        loop.on(events.Backward, self._on_backward)
        put_under(loop, self._script, self._map, None, self._amp, self._refused, self._request.device)

    def result(self, crash: BaseException | None) -> Proof:
        """`crash` is the script's own exception."""
        if crash is None:
            return self._result
        if isinstance(crash, EOFError):
            return self._result._replace(obstacle="The script asked for input again, and there was none left.")
        return self._result._replace(failure=f"it raises {one_line(crash)}")

    def _on_call(self, call: events.ModuleCall) -> Any:
        result = call.proceed()
        if (model := call.model) is not None:
            self._models.add(model)
            self._is_training = torch.is_grad_enabled() and model.training and is_trainable(model)
            if self._blocks_since_backward > _MOST_BLOCKS_A_STEP * self._request.steps:
                if any(output.isnan().any() for output in measurable_in(result)):
                    self._stop(failure="its model gives NaN, and it no longer calls backward()")
                self._stop(obstacle="The script goes on calling its model, and no longer calls backward().")
        return result

    def _on_block(self, block: events.Block) -> None:
        self._blocks_since_backward += self._is_training and not self._loop.blocks

    def _on_scale(self, call: events.Scale) -> Any:
        self._has_scaled_a_loss = True
        return call.proceed()

    def _on_grad(self, call: events.Grad) -> Any:
        self._has_scaled_slopes |= self._has_scaled_a_loss
        return call.proceed()

    def _on_backward(self, call: events.Backward) -> None:
        is_finite = all(bool(loss.isfinite().all()) for loss in tensors_in(call.outputs))
        if not is_finite and not self._may_come_from_the_scale():
            self._stop(failure=f"its loss is not finite in step {self._counter.steps}")
        call.proceed()
        self._has_scaled_a_loss = self._has_scaled_slopes = False
        self._blocks_since_backward, self._steps_at_backward = 0, self._counter.steps
        self._result = Proof(self._result.steps + (self._counter.steps >= self._request.skip))
        if self._result.steps >= 2 * self._request.steps:
            self._stop()

    def _may_come_from_the_scale(self) -> bool:
        """A penalty, or SAM's second loss, is computed from scaled gradients, which overflow as a matter of course."""
        gradients = (weight.grad for model in self._models for weight in model.parameters())
        is_routine = any(not one.isfinite().all() for one in gradients if one is not None and not one.is_sparse)
        return self._has_scaled_slopes or (is_routine and self._counter.steps == self._steps_at_backward)

    def _refused(self, reason: str) -> NoReturn:
        self._stop(obstacle=reason)

    def _stop(self, failure: str | None = None, obstacle: str | None = None) -> NoReturn:
        self._result = Proof(self._result.steps, failure, obstacle)
        self._loop.stop()
