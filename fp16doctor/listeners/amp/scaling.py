"""Scales each backward pass of a script that has no scaler, and shows the script only true gradients."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator, ValuesView
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.identity import IdentitySet
from fp16doctor.listeners.amp.fitting import Trials, peak_of_all
from fp16doctor.listeners.amp.hooks import GradientHooks
from fp16doctor.listeners.amp.ranks import Ranks, Sharing
from fp16doctor.listeners.skipping import skip_steps
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.recording.gradient_flow import leaves_of
from fp16doctor.records.scaling import DEFAULT_SCALE, ScalerSettings
from fp16doctor.runtime import parallel
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support import frames, private
from fp16doctor.torch_support.tensors import HALF_DTYPES, is_plain, widen
from fp16doctor.torch_support.trees import are_finite, map_tensors, tensors_in

Pass = events.Backward | events.Grad

# So many halvings take the default scale to 2⁻¹⁶.
_MOST_EVALUATIONS = 32
_HALF_WEIGHTS = "--amp needs the trainable weights in FP32, and some are {}. Load them in FP32; frozen ones may stay."


class AddedScaling:
    """Makes each backward pass a whole step of `scaler`: scaled, unscaled and checked before the script goes on.

    If a pass that trains overflows, the gradients that it reached are zero, so an update that is written by hand does
    nothing, and an optimizer's next step passes over those weights. Any other pass, such as that of a saliency map, is
    given a scale at which it fits. All this is left out while `is_wanted` says no, as it does once the script has a
    scaler of its own.
    """

    def __init__(
        self, loop: Loop, scaler: Scaler, is_wanted: Callable[[], bool], refuse: Callable[[str], NoReturn]
    ) -> None:
        self._loop, self._scaler, self._is_wanted, self._refuse = loop, scaler, is_wanted, refuse
        # For the passes that must not move that scale: those that DDP does not share, and those with a fitted scale.
        self._unshared, self._fitted = Scaler(scaler.settings, "cpu"), Scaler(ScalerSettings(), "cpu")
        self._hooks, self._ranks = GradientHooks(loop), Ranks(loop, scaler)
        # A reentrant checkpoint hides its weights from the graph, so those of the models are taken too.
        self._models = WeakIdKeyDictionary()
        # The weights whose gradients overflowed, each with the scaler of that pass.
        self._overflowed = WeakIdKeyDictionary()
        # The call stacks of passes that an optimizer's step has followed, and that of the latest pass.
        self._training_places: set[object] = set()
        self._latest_place: object = None
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.Backward, self._on_backward)
        loop.on(events.Grad, self._on_grad)
        loop.on(events.StepBegins, self._before_step)
        skip_steps(loop, self._overflowed.__contains__)
        loop.on(events.StepEnded, self._after_step)

    def _on_call(self, call: events.ModuleCall) -> Any:
        if call.model is not None:
            self._models[call.model] = None
        return call.proceed()

    def _on_backward(self, call: events.Backward) -> None:
        if not self._is_due():
            call.proceed()
            return
        leaves = list(IdentitySet(leaf for output in tensors_in(call.outputs) for leaf in leaves_of(output)))
        of_models = [weight for model in self._models for weight in model.parameters() if weight.requires_grad]
        holders = list(IdentitySet([*leaves, *of_models, *self._hooks.retained]))
        sharing, shared = self._ranks.begin_pass(), self._ranks.shared_weights()
        # Other ranks would not hear of a scale that this one finds.
        targets = [] if any(leaf in shared for leaf in leaves) else leaves
        scaler = self._unshared if sharing is Sharing.NEVER else self._scaler
        if call.creates_graph:
            self._at_scale(call, self._tried(call, targets, Trials.balanced) or 1.0, holders)
        elif self._trains(leaves) or not targets:
            self._accumulate(call, scaler, holders, sharing, shared)
        else:
            is_for_inputs = not any(model.training for model in self._models) and not _are_weights(leaves)
            # With no trial, a scale of 1 gives what autocast alone would.
            fitting = self._fitting(call, targets, scaler) or (self._fitted_to(1.0) if is_for_inputs else scaler)
            self._accumulate(call, fitting, holders, sharing, shared)
        # A teacher that only runs under `no_grad` is often left unfrozen.
        self._refuse_half_weights([holder for holder in holders if holder.grad is not None])
        self._hooks.run_waiting()

    def _on_grad(self, call: events.Grad) -> Any:
        if not self._is_due():
            return call.proceed()
        if isinstance(given := call.argument(1, "inputs"), (Iterator, ValuesView, nn.ParameterList)):
            # `model.parameters()` can be read only once.
            call.replace(1, "inputs", given := tuple(given))
        inputs, retained = list(tensors_in(given)), list(self._hooks.retained)
        if call.creates_graph:
            return self._at_scale(call, self._tried(call, inputs, Trials.balanced) or 1.0, retained)
        if not _are_weights(inputs):
            scale = self._tried(call, inputs, functools.partial(Trials.highest, scale=DEFAULT_SCALE))
            return self._at_scale(call, scale or 1.0, retained)
        self._refuse_half_weights(inputs)
        scaler = self._unshared if self._ranks.shared_weights() else self._scaler
        # A pass that keeps its graph is seldom the last of its step. It may only weigh one loss against another.
        if not self._trains(inputs, is_doubtful=bool(call.argument(3, "retain_graph"))):
            scaler = self._fitting(call, inputs, scaler) or scaler
        scale = scaler.get_scale()
        _multiply(retained, scale)
        # Copies, since two gradients may share their memory.
        gradients = map_tensors(torch.clone, self._scaled(call, scaler.scale, scale))
        _multiply(retained, 1 / scale)
        holders = [gradient.detach() for gradient in tensors_in(gradients)]
        for holder in holders:
            holder.grad = holder.detach()
        if _overflows(holders, scaler):
            self._overflowed.update((weight, scaler) for weight in inputs)
            for gradient in _gradients(holders):
                gradient.zero_()
        return gradients

    def _before_step(self, step: events.StepBegins) -> None:
        if self._hooks.scale is not None:
            self._refuse("--amp cannot unscale the gradients of an optimizer that steps inside the backward pass.")
        if isinstance(step.optimizer, torch.optim.LBFGS) and step.closure is not None:
            step.closure = functools.partial(self._until_it_fits, step.closure, step.weights)

    def _after_step(self, step: events.StepEnded) -> None:
        self._training_places.add(self._latest_place)
        for weight in step.weights:
            self._overflowed.pop(weight, None)

    def _until_it_fits(self, closure: Callable[[], Any], weights: list[Tensor]) -> Any:
        """Call a line search's closure again after an overflow. It would take a zero gradient for the minimum."""
        for _ in range(_MOST_EVALUATIONS):
            for weight in weights:
                self._overflowed.pop(weight, None)
            skipped = self._scaler.skipped_steps
            loss = closure()
            # No scale cures a loss that is not finite. But ranks must all repeat, and the others may have a finite one.
            if self._scaler.skipped_steps == skipped or not (parallel.is_distributed() or are_finite(loss)):
                break
        return loss

    def _is_due(self) -> bool:
        """Whether to scale the pass that is about to begin. One inside another has that one's scale."""
        is_outermost = self._hooks.scale is None and private.running_node() is None and not private.is_transforming()
        return is_outermost and self._scaler.is_enabled() and self._is_wanted()

    def _trains(self, targets: list[Tensor], is_doubtful: bool = False) -> bool:
        """Whether a pass reaches only the weights of models in training mode, or has led to a step before."""
        trained = IdentitySet(weight for model in self._models if model.training for weight in model.parameters())
        if not is_doubtful and all(target in trained for target in targets):
            self._latest_place = None
            return True
        self._latest_place = tuple((frame.f_code, frame.f_lineno) for frame in frames.users_frames())
        return self._latest_place in self._training_places

    def _tried(self, call: Pass, targets: list[Tensor], search: Callable[[Trials], float | None]) -> float | None:
        """The scale that `search` finds. None if there is none, or if the pass cannot be tried."""
        with self._loop.unseen(), private.without_modes():
            trials = Trials(call.outputs, call.seeds, targets)
            is_sharded = parallel.is_distributed() and any(map(parallel.is_sharded, self._models))
            if is_sharded or not trials.are_possible():
                return None
            with self._hooks.muted():
                return search(trials)

    def _fitting(self, call: Pass, targets: list[Tensor], scaler: Scaler) -> Scaler | None:
        """`scaler` if the pass fits at its scale, or else one with a lower scale at which it does."""
        scale = self._tried(call, targets, functools.partial(Trials.highest, scale=scaler.get_scale()))
        return None if scale is None else scaler if scale == scaler.get_scale() else self._fitted_to(scale)

    def _fitted_to(self, scale: float) -> Scaler:
        self._fitted.jump_to(scale)
        return self._fitted

    def _accumulate(
        self, call: Pass, scaler: Scaler, holders: list[Tensor], sharing: Sharing, shared: IdentitySet[Tensor]
    ) -> None:
        """Make the pass as a step of `scaler`, and leave a true gradient in each holder's `.grad`, or zero."""
        for holder in holders:
            # A mark from a pass that this rank made alone must not make it skip a step that the others take.
            if holder.grad is None or (sharing is Sharing.NOW and self._overflowed.get(holder) is not scaler):
                self._overflowed.pop(holder, None)
        scale = scaler.get_scale()
        # What has accumulated takes the scale too. A power of two rounds nothing, and this needs no second copy.
        _multiply(holders, scale)
        before = [(one, private.version(one)) for one in _gradients(holders) if is_plain(one)]
        is_alarm = sharing is Sharing.NOW and self._ranks.take_alarm()
        self._scaled(call, functools.partial(_overflowing, scaler) if is_alarm else scaler.scale, scale)
        if sharing is Sharing.LATER:
            # An overflow stays in the gradients until the pass that shares them.
            _multiply(holders, 1 / scale)
            return
        untouched = IdentitySet(gradient for gradient, version in before if private.version(gradient) == version)
        # The shared scale may only move for gradients that all ranks have.
        own = [holder for holder in holders if holder not in shared] if sharing is Sharing.NOW else []
        _multiply(own, 1 / scale)
        if not _overflows([holder for holder in holders if holder in shared] if own else holders, scaler):
            holders = own if peak_of_all(_gradients(own)) == torch.inf else []
            self._ranks.has_alarm = bool(holders)
        for holder in holders:
            gradient = holder.grad
            if gradient is not None and (gradient not in untouched or peak_of_all([gradient]) == torch.inf):
                self._overflowed[holder] = scaler
                gradient.detach().zero_()

    def _at_scale(self, call: Pass, scale: float, holders: list[Tensor]) -> Any:
        """Make a pass that is known to fit. Its gradients are unscaled by ops that a later pass can go through."""
        if scale == 1:
            return call.proceed()
        _multiply(holders, scale)
        gradients = self._scaled(call, lambda outputs: map_tensors(lambda one: one * scale, outputs), scale)
        _multiply(holders, 1 / scale)
        with torch.enable_grad():
            return map_tensors(lambda gradient: widen(gradient) / scale, gradients)

    def _scaled(self, call: Pass, multiply: Callable[[Any], Any], scale: float) -> Any:
        outputs = call.argument(0, "tensors", "outputs")
        call.kwargs = {name: value for name, value in call.kwargs.items() if name not in ("tensors", "outputs")}
        with torch.enable_grad():
            call.args = (multiply(map_tensors(widen, outputs)), *call.args[1:])
        with self._hooks.at(scale):
            return call.proceed()

    def _refuse_half_weights(self, weights: list[Tensor]) -> None:
        for weight in weights:
            if isinstance(weight, nn.Parameter) and weight.dtype in HALF_DTYPES:
                self._refuse(_HALF_WEIGHTS.format(weight.dtype))


@torch.no_grad()
def _overflows(holders: list[Tensor], scaler: Scaler) -> bool:
    """Unscale each holder's `.grad` and end the scaler's step. Gives whether any was not finite."""
    skipped = scaler.skipped_steps
    # The scaler's kernel takes no 16-bit gradient, such as that of an activation which was made a leaf.
    _multiply((holder for holder in holders if holder.dtype in HALF_DTYPES), 1 / scaler.get_scale())
    wide = _one_for_each_gradient(holder for holder in holders if holder.dtype not in HALF_DTYPES)
    stand_in: Any = types.SimpleNamespace(param_groups=[{"params": wide}])
    scaler.unscale_(stand_in)
    scaler.update()
    return scaler.skipped_steps > skipped


def _overflowing(scaler: Scaler, outputs: Any) -> Any:
    return map_tensors(lambda output: output * torch.inf, scaler.scale(outputs))


def _multiply(holders: Iterable[Tensor], factor: float) -> None:
    """Multiply each `.grad`: in place, unless it has a graph. One that several holders share is multiplied once."""
    done = IdentitySet[Tensor]()
    for holder in holders:
        gradient = holder.grad
        if gradient is None or gradient in done:
            continue
        if gradient.requires_grad:
            with torch.enable_grad():
                holder.grad = gradient * factor
        else:
            gradient.mul_(factor)
            done.add(gradient)


def _one_for_each_gradient(holders: Iterable[Tensor]) -> list[Tensor]:
    """Leave out each holder whose `.grad` is another's too, as a worker's is its shared model's in A3C."""
    return list({id(holder.grad): holder for holder in holders}.values())


def _gradients(holders: Iterable[Tensor]) -> list[Tensor]:
    return [holder.grad for holder in holders if holder.grad is not None]


def _are_weights(tensors: list[Tensor]) -> bool:
    return all(isinstance(tensor, nn.Parameter) for tensor in tensors)
