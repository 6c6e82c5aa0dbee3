"""Builds and places the model under study, and leaves it as it was found."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from fp16doctor.emulation.switch import cuda_numerics
from fp16doctor.errors import InputError, is_out_of_memory, reraise_if_not_numerical, user_code
from fp16doctor.formats import HALF, judging
from fp16doctor.recording.ops import eager
from fp16doctor.recording.state import ModelState
from fp16doctor.replay.attention import one_attention_kernel
from fp16doctor.replay.batches import fresh, on_device
from fp16doctor.replay.inference import InferenceRunner
from fp16doctor.replay.placement import choices_to_leave, choose_device, place
from fp16doctor.replay.step_runner import Settings, StepRunner
from fp16doctor.runtime import roles
from fp16doctor.torch_support import private
from fp16doctor.torch_support.full_precision import outside_autocast
from fp16doctor.torch_support.quantised import as_plain_products
from fp16doctor.torch_support.random_draws import RandomState, seed_everything
from fp16doctor.torch_support.tensors import HALF_DTYPES
from fp16doctor.workload.workload import Workload


@contextlib.contextmanager
def open_runner(
    workload: Workload, settings: Settings, mode: str = "autocast", emulate: bool = True, trains: bool = False
) -> Iterator[StepRunner]:
    """Build and place the workload's model, and give a runner for it. All is put back when the block ends.

    Without `emulate`, kernels are left alone, to be timed. Pass `trains` if you will step the weights.
    """
    is_inference = mode == "inference" or workload.is_inference
    device = choose_device(workload.device or settings.device)
    if settings.device is not None and choose_device(settings.device).type != device.type:
        raise InputError(f"The loop keeps its model on {device}, so its steps cannot run on {settings.device}.")
    if is_inference and workload.is_captured and not workload.is_inference:
        raise InputError("These steps are training steps. For inference, name a script, a model file or hf:NAME.")
    with contextlib.ExitStack() as undo:
        for context in (workload.surroundings(), judging(settings.dtype), outside_autocast()):
            undo.enter_context(context)
        undo.callback(RandomState().restore)
        seed_everything(settings.seed)
        if emulate:
            undo.enter_context(cuda_numerics(device.type, HALF.dtype))
        model = _build(workload, is_inference)
        steps_weights = trains or (workload.build_optimizer is not None and not is_inference)
        origin = undo.enter_context(_put_back(model, steps_weights)) if workload.borrowed else None
        if is_inference or not model.training:
            model.train(not is_inference)
        runner = (InferenceRunner if is_inference else StepRunner)(workload, model, place(model, device), origin)
        _widen_trainable(runner)
        undo.enter_context(torch.set_grad_enabled(not is_inference))
        if emulate:
            for context in (one_attention_kernel(device), eager(), as_plain_products(model.modules())):
                undo.enter_context(context)
        _initialise(runner)
        yield runner


def _build(workload: Workload, is_inference: bool) -> nn.Module:
    with user_code("build_model()"):
        model = workload.build_model()
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not {type(model).__name__}. Several go in one ModuleDict.")
    # It runs eagerly here, and the map should have the bare model's names.
    if (original := private.compiled_original(model)) is not None:
        model = original
    if any(map(roles.is_governed, model.modules())):
        raise InputError(
            "A precision map is in force on this model. Call precision.remove(), and pass the map instead."
        )
    if not is_inference and not any(one.requires_grad for one in (*model.parameters(), *workload.loose_weights)):
        raise InputError("The model has no trainable parameter, so the loss has no gradient. Try --mode inference.")
    return model


def _widen_trainable(runner: StepRunner) -> None:
    """Convert trainable 16-bit weights to FP32, since the reference needs FP32 gradients."""
    for name, weight in runner.weights.items():
        if weight.dtype in HALF_DTYPES and runner.workload.trains(weight):
            runner.trainable_in_half[name] = weight.dtype
            weight.data = weight.data.float()


def _initialise(runner: StepRunner) -> None:
    """Call the model once, to give lazy layers their weights and to learn which inputs must stay on the CPU."""
    is_lazy = any(isinstance(weight, nn.UninitializedParameter) for weight in runner.model.parameters())
    if not is_lazy and runner.device.type == "cpu":
        return
    random, batch = RandomState(), next(runner.batches(placed=False), None)
    state = None if is_lazy else runner.save_state()
    for left in choices_to_leave(batch) if batch is not None else ():
        try:
            with runner.in_fp32(state) as (_, guard), guard:
                runner.loss(fresh(on_device(batch, runner.device, left)))
        except Exception as error:
            # `bench` may go on with smaller batches. The other commands run out again, and say so.
            if is_out_of_memory(error):
                break
            reraise_if_not_numerical(error)
        else:
            runner.left_on_cpu = left
            break
    if state is not None:
        state.restore()
        random.restore()


@contextlib.contextmanager
def _put_back(model: nn.Module, steps_weights: bool) -> Iterator[ModelState]:
    """Restore a borrowed model's state, weights and gradients when the block ends.

    Frozen weights are never copied, and trainable ones only if an optimizer will change them.
    """
    if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise InputError("The model has lazy layers with no weights yet. Call it once first.")
    state = ModelState(model)
    weights = [(weight, weight.data, weight.grad) for weight in model.parameters()]
    copies = [
        (data, data.to("cpu", copy=True)) for weight, data, _ in weights if steps_weights and weight.requires_grad
    ]
    model.zero_grad(set_to_none=True)
    try:
        yield state
    finally:
        for data, values in copies:
            data.copy_(values)
        for weight, data, gradient in weights:
            weight.grad = None
            # A quantised layer may have laid its weight out anew.
            if weight.is_floating_point() or weight.is_complex():
                weight.data = data
            weight.grad = gradient
        state.restore()
