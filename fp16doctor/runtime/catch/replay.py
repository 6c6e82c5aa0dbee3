"""Keeps a step's calls into the model, so that a bad one can be run again under a recorder."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fp16doctor.recording.ops import eager
from fp16doctor.recording.shadow import ShadowFp32Mode
from fp16doctor.recording.state import ModelState
from fp16doctor.records.facts import TensorId
from fp16doctor.runtime.names import without_wrappers
from fp16doctor.torch_support import private
from fp16doctor.torch_support.trees import map_tensors, tensors_in

# Enough for any gradient accumulation, and a bound on the batches held by a loop that never steps.
_MOST_CALLS = 256


class Call(NamedTuple):
    """One call into the model, with what it takes to make it again."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Dropout must fall as it did. Compiled code cannot read the generator.
    draws: torch.Tensor | None


class Retainer:
    """A forward pre-hook. A copy of it, as in a copied or pickled model, does nothing."""

    def __init__(self, on_call: Callable[[], None] | None = None) -> None:
        self.calls: list[Call] = []
        self.generator = torch.default_generator
        self.paused = on_call is None
        self._compiled_call: tuple[Any, ...] | None = None
        self._on_call = on_call

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.paused or not torch.is_grad_enabled():
            return
        if torch.compiler.is_compiling():
            # A growing list would recompile on every call.
            self._compiled_call = (module, args, kwargs)
        elif self._on_call is not None and len(self.calls) < _MOST_CALLS and private.running_node() is None:
            self._on_call()
            self.calls.append(Call(module, args, kwargs, self.generator.get_state()))

    def collect(self) -> None:
        if self._compiled_call is not None and len(self.calls) < _MOST_CALLS:
            module, args, kwargs = self._compiled_call
            self.calls.append(Call(module, args, kwargs, None))
        self._compiled_call = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Retainer, ()


class Replayer:
    """Runs the retained calls again."""

    def __init__(self, model: nn.Module, on_call: Callable[[], None]) -> None:
        self.retainer = Retainer(on_call)
        self._model = model
        self._handles: list[RemovableHandle] = []
        self._level = [model]
        self._found = False
        self._hook_level()

    def finish_step(self, device: torch.device) -> None:
        if not self._found:
            self._found = bool(self.retainer.calls)
            if device.type == "cuda":
                self.retainer.generator = torch.cuda.default_generators[device.index]
        if not self._found and self._level:
            # The loop calls something further in, such as `self.net` from a `training_step`.
            self._level = [child for module in self._level for child in module.children()]
            self._hook_level()
        self.retainer.calls.clear()

    def replay(self, mode: ShadowFp32Mode, region: Callable[[], Any]) -> tuple[list[TensorId], RuntimeError | None]:
        """The tensors that the calls returned, and the exception if one raised."""
        state, outputs = ModelState(self._model), []
        self.retainer.paused = True
        try:
            with eager(), torch.no_grad(), mode.tracker.tracking():
                for call in self.retainer.calls:
                    if call.draws is not None:
                        self.retainer.generator.set_state(call.draws)
                    args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), (call.args, call.kwargs))
                    with region(), mode:
                        result = without_wrappers(call.module)(*args, **kwargs)
                    outputs += [output for output in map(mode.provenance.id_of, tensors_in(result)) if output]
        except RuntimeError as error:
            return outputs, error
        except ValueError:
            # A model's own check for NaN; the recorder has seen the cause by then.
            return outputs, None
        finally:
            self.retainer.paused = False
            state.restore()
        return outputs, None

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.retainer.calls.clear()

    def _hook_level(self) -> None:
        self._level = [called for module in self._level for called in _callables(module)]
        self._handles += [called.register_forward_pre_hook(self.retainer, with_kwargs=True) for called in self._level]


def _callables(module: nn.Module) -> Iterator[nn.Module]:
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _callables(child)
