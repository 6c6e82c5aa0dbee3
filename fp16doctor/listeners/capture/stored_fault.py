"""Stores the step at which `scan --until-fault` stopped, so that a bare `tune` need not train up to it again.

The file holds the weights and the tape. A tape's modules and weights are stored by name, and found again in the script.
"""

import contextlib
import io
import pickle
import pkgutil
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.errors import InputError
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.listeners.capture.workloads import weights_that_move
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.loop.models import Models
from fp16doctor.recording.state import ModelState
from fp16doctor.torch_support import private

_UNREADABLE = "The step that the last scan stored no longer fits the script. Scan again."


def store(path: Path, tape: Tape, models: Models, first_models: Sequence[nn.Module], with_batch: bool) -> None:
    """Save the models' current weights. With `with_batch`, save the tape too if it can be pickled.

    `first_models` are those of the script's first steps, which are all that `tune` meets. A later model, such as the
    next fold's, is stored under the name of the one that it has replaced.
    """
    named, replaced = {}, [one for one in first_models if one not in tape.models]
    for model in tape.models:
        alike = (one for one in replaced if model not in first_models and _layout(one) == _layout(model))
        prefixes = map(models.prefix_of, [*alike, model])
        named[next(prefix for prefix in prefixes if prefix not in named)] = model
    weights = {}
    for prefix, model in named.items():
        moving = set(map(id, weights_that_move(model)))
        weights[prefix] = {name: one.data for name, one in model.named_parameters() if id(one) in moving}
    pickled = io.BytesIO()
    try:
        # Earlier calls first, so that pickling a long chain does not hit the recursion limit.
        _Pickler(pickled, named).dump(tape.calls if with_batch else None)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        pickled = io.BytesIO(pickle.dumps(None))
    torch.save({"weights": weights, "tape": pickled.getvalue()}, path)


class StoredFault:
    """Loads the stored weights into each of the loop's models at its first call. Calls `refuse` if they do not fit."""

    def __init__(self, loop: Loop, path: Path, refuse: Callable[[str], Any]) -> None:
        try:
            self._stored = torch.load(path, "cpu", weights_only=True, mmap=True)
        except (OSError, RuntimeError, pickle.UnpicklingError):
            raise InputError(_UNREADABLE) from None
        self._loop, self._refuse = loop, refuse
        self._models: dict[str, nn.Module] = {}
        loop.on(events.ModuleCall, self._on_call)

    def tape(self) -> Tape | None:
        """The stored tape. None if there is none, or if it needs a model that the script has not called yet."""
        unpickler = pickle.Unpickler(io.BytesIO(self._stored["tape"]))
        unpickler.persistent_load = lambda key: _parts(self._models[key[0]])[key[1]]  # type: ignore[method-assign]
        with contextlib.suppress(KeyError, AttributeError, ImportError, ValueError):
            if (calls := unpickler.load()) is not None:
                return Tape(calls[-1])
        return None

    def _on_call(self, call: events.ModuleCall) -> Any:
        if call.model is not None and (prefix := self._loop.models.prefix_of(call.model)) not in self._models:
            self._models[prefix], weights = call.model, dict(call.model.named_parameters())
            with private.without_modes():
                for name, values in self._stored["weights"].get(prefix, {}).items():
                    if name not in weights or weights[name].shape != values.shape:
                        self._refuse(_UNREADABLE)
                    weights[name].data.copy_(values)
        return call.proceed()


class _Pickler(pickle.Pickler):
    """Pickles modules, weights and buffers by name, since the script rebuilds them, and the rest by value."""

    def __init__(self, file: io.BytesIO, models: dict[str, nn.Module]) -> None:
        super().__init__(file)
        self._names = {id(part): (prefix, key) for prefix, one in models.items() for key, part in _parts(one).items()}

    def persistent_id(self, value: Any) -> Any:
        return self._names.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, events.Block):
            return events.Block, (None, value.dtype, value.line, value.is_ours, value.calls_a_model)
        if isinstance(value, ModelState):
            return value.portable()
        if isinstance(value, types.ModuleType):
            return pkgutil.resolve_name, (value.__name__,)
        # Pickle cannot find many of torch's functions and methods by their `__qualname__`.
        is_function = isinstance(value, (types.FunctionType, types.MethodWrapperType))
        if is_function and (name := _torch_name(value)) is not None:
            return pkgutil.resolve_name, (name,)
        return NotImplemented


def _torch_name(function: Any) -> str | None:
    if str(getattr(function, "__module__", "")) == "torch.autograd":
        return f"torch.autograd.{function.__name__}"
    return torch.overrides.resolve_name(function)  # type: ignore[no-any-return]


def _layout(model: nn.Module) -> tuple[str, dict[str, torch.Size]]:
    return type(model).__name__, {name: weight.shape for name, weight in model.named_parameters()}


def _parts(model: nn.Module) -> dict[str, nn.Module | Tensor]:
    return {**dict(model.named_modules()), **dict(model.named_parameters()), **dict(model.named_buffers())}
