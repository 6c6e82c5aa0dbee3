"""Makes a call into the model again, so that the run cannot tell that it was made."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp16doctor.recording.fp32_guard import Fp32Guard
from fp16doctor.recording.ops import eager
from fp16doctor.recording.state import ModelState
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.runtime.parallel import is_sharded
from fp16doctor.torch_support import private
from fp16doctor.torch_support.quantised import as_plain_products
from fp16doctor.torch_support.trees import map_tensors

_sandboxes: list[nn.Module] = []


class Call(NamedTuple):
    """One call into the model, with the generator's state so that dropout falls as it did."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Compiled code cannot read these.
    generator: torch.Generator | None
    draws: Tensor | None
    with_grad: bool = True


class Retainer:
    """A module hook of catch's. A copy of it, as in a copied or pickled model, does nothing.

    Pickled models name this class, so it cannot move.
    """

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self._hook = hook

    def __call__(self, *arguments: Any) -> None:
        if self._hook is not None and not is_replaying():
            self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Retainer, ()


def is_replaying() -> bool:
    """Whether catch is making a call again."""
    return bool(_sandboxes)


def replay(model: nn.Module, call: Call, context: Callable[[], Any]) -> Any:
    """What the call returns inside `context`, for copies of its arguments and with none of the user's hooks.

    The model's buffers and attributes, any weight that the call writes to, and the random generators are put back.
    """
    state = ModelState(model)
    writes = Fp32Guard(ModuleTracker(), False, model.parameters(), lambda weight, _: state.keep(weight, weight))
    _sandboxes.append(model)
    try:
        args, kwargs = _copied_arguments(model, call)
        if call.generator is not None and call.draws is not None:
            call.generator.set_state(call.draws)
        # A model may take gradients in its forward pass, but FSDP would then wait for a backward pass.
        with_grad = call.with_grad and not is_sharded(model)
        with (
            _only_torchs_hooks(model),
            eager(),
            torch.set_grad_enabled(with_grad),
            as_plain_products(model.modules()),
            context(),
            writes,
        ):
            return call.module(*args, **kwargs)
    finally:
        _sandboxes.pop()
        state.restore()
        torch.clear_autocast_cache()


class _CopyingAnyTensor(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that is part of a graph, as those in a cache object are."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **(kwargs or {}))


def _copied_arguments(model: nn.Module, call: Call) -> Any:
    shared = {id(part): part for part in (*model.modules(), *model.parameters())}
    with _CopyingAnyTensor():
        arguments = copy.deepcopy((call.args, call.kwargs), shared)
    device = next(model.parameters(), torch.empty(0)).device

    def usable(tensor: Tensor) -> Tensor:
        # A replica's arguments are on its own GPU. Cloning makes them no leaves, so that they can change in place.
        moved = tensor.to(device) if tensor.is_cuda and device.type == "cuda" else tensor
        return moved.clone() if moved.requires_grad else moved

    with torch.enable_grad():
        return map_tensors(usable, arguments)


@contextlib.contextmanager
def _only_torchs_hooks(model: nn.Module) -> Iterator[None]:
    """Switch off the user's hooks. Torch's own, as of weight norm, pruning and FSDP, are part of the model."""
    tables = [(table, dict(table)) for table in private.hook_tables(model) if table]
    try:
        for table, hooks in tables:
            for key, hook in hooks.items():
                function = hook.func if isinstance(hook, functools.partial) else hook
                if not str(getattr(function, "__module__", "")).startswith("torch."):
                    del table[key]
        yield
    finally:
        for table, hooks in tables:
            table.clear()
            table.update(hooks)
