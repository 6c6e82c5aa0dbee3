"""A workload as calls of its model that can be repeated, in any precision and on a reloaded copy of the model."""

import contextlib
import functools
import hashlib
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.errors import InputError, UserCodeError, user_code
from fp16doctor.listeners.capture.templates import Template, fixed, template_of, tensors_within
from fp16doctor.recording.ops import OpInfo, OpRecorder
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.replay import generation
from fp16doctor.replay.batches import fresh
from fp16doctor.replay.step_runner import StepRunner
from fp16doctor.torch_support import frames, private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import is_plain, storage_key
from fp16doctor.torch_support.trees import tensors_in

# The first token fills the cache, the second reads it, and the third reads what the second has added.
_NEW_TOKENS = 3

Hook = Callable[[str, Any], None]


@dataclass(eq=False)
class Call:
    """A repeatable call, `function(model, arguments)`. `kind` names its entry point, such as a module or `infer()`."""

    kind: str
    function: Callable[[Any, Any], Any]
    arguments: Template
    # A hash of the kind and the inputs, which finds repeated batches and seeds the call's random draws.
    fingerprint: bytes
    # For a text generator, the inputs from which to test generation.
    prompts: dict[str, Tensor] | None = None

    def __call__(self, model: nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
        """Make the call on `model`, with `convert` applied to a copy of each tensor among the arguments."""
        return self.function(model, self.arguments(convert))


def of_infer(runner: StepRunner, model: nn.Module, batch: Any) -> Call:
    """A call of the workload's `infer` with this batch."""
    return _call("infer()", runner.workload.infer, batch, batch, generation.prompts_in(model, batch))


def of_generation(prompts: dict[str, Tensor]) -> Call:
    """A call that generates a few tokens with a KV cache. Later runs are fed the tokens that the first one chose."""
    chosen: list[Tensor] = []

    def generate(model: Any, given: dict[str, Any]) -> Tensor:
        counts = itertools.count(1)
        stop: Any = {
            "stopping_criteria": [lambda rows, _: rows.new_full([len(rows)], next(counts) >= _NEW_TOKENS).bool()]
        }
        tokens, logits = generation.generate(model, given | stop, next(iter(chosen), None))
        chosen[:] = [tokens]
        return logits

    return _call("generate()", generate, prompts, prompts, None)


class CallRecorder(OpRecorder):
    """Finds the outermost calls of a model, or of its parts, that a loss function or a script's tape makes."""

    def __init__(self, runner: StepRunner, model: nn.Module) -> None:
        super().__init__(ModuleTracker())
        self._runner, self._model, self._depth = runner, model, 0
        self._calls: list[Call] = []
        self._names = {storage_key(one): name for name, one in model.state_dict().items() if is_plain(one)}
        # The weights that code outside those calls reads by itself.
        self.read_outside: set[str] = set()

    def calls_in(self, batch: Any) -> list[Call]:
        """Run the loss on one batch, and return the calls that it made.

        Gradients cost memory, so they are on only if the loss fails without them, as a gradient penalty does.
        """
        try:
            return self._recorded(batch, with_grad=False)
        except UserCodeError:
            return self._recorded(batch, with_grad=True)

    def _recorded(self, batch: Any, with_grad: bool) -> list[Call]:
        self._calls, self._depth = [], 0
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.set_grad_enabled(with_grad))
            undo.enter_context(around_modules(self._model, self._enter, self._leave))
            if not self._runner.workload.is_captured and "forward" not in vars(self._model):
                undo.enter_context(self._following_forward())
            _, guard = undo.enter_context(self._runner.in_fp32())
            with guard, self, user_code("The script" if self._runner.workload.is_captured else "loss()"):
                self._runner.workload.loss(self._runner.model, fresh(batch))
        if not self._calls:
            raise InputError("loss() calls no module of the model. Add infer(model, batch), which returns its outputs.")
        return self._calls

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        # A backward pass reads the weights on behalf of the calls that were recorded.
        if not self._depth and private.running_node() is None:
            keys = (storage_key(tensor) for tensor in tensors_in((args, kwargs)) if is_plain(tensor))
            self.read_outside.update(self._names[key] for key in keys if key in self._names)
        return self.run(op, info, args, kwargs)

    @contextlib.contextmanager
    def _following_forward(self) -> Iterator[None]:
        """Record direct calls of `model.forward` too, which run no hooks."""
        original = self._model.forward

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            self._enter("", (args, kwargs))
            result = original(*args, **kwargs)
            self._leave("", result)
            return result

        vars(self._model)["forward"] = forward
        try:
            yield
        finally:
            del vars(self._model)["forward"]

    def _enter(self, name: str, arguments: Any) -> None:
        if not self._depth and self._model.get_submodule(name).state_dict():
            if private.is_transforming():
                raise InputError("The model is called under torch.func. Add infer(model, batch) to a model file.")
            args, kwargs = arguments
            has_prompts = not name and kwargs.get("past_key_values") is None
            prompts = generation.prompts_in(self._model, args[0] if args else kwargs) if has_prompts else None
            function = functools.partial(_call_module, name)
            self._calls.append(_call(name or "the model", function, arguments, kwargs | {0: args}, prompts))
        self._depth += 1

    def _leave(self, name: str, result: Any) -> None:
        self._depth -= 1


@contextlib.contextmanager
def around_modules(model: nn.Module, enter: Hook, leave: Hook) -> Iterator[None]:
    """Call `enter(name, (args, kwargs))` before each of the model's modules runs, and `leave(name, result)` after."""
    with contextlib.ExitStack() as undo:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                before = functools.partial(lambda name, _, *arguments: enter(name, arguments), name)
                after = functools.partial(lambda name, _, __, result: leave(name, result), name)
                undo.enter_context(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(after, always_call=True))
        yield


def users_frame() -> FrameType | None:
    """The innermost frame of the model's code, within the call that is running."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is Call.__call__.__code__:
            break
        if frames.is_users(frame):
            return frame
    return None


def _call_module(name: str, model: nn.Module, arguments: Any) -> list[Tensor]:
    """Call a submodule, and return every tensor in its result, since the code around it may read any of them."""
    return list(tensors_within(model.get_submodule(name)(*arguments[0], **arguments[1])))


def _call(kind: str, function: Any, arguments: Any, inputs: Any, prompts: dict[str, Tensor] | None) -> Call:
    """A Call that keeps a copy of `arguments`, and is fingerprinted by the values in `inputs`."""
    digest = hashlib.sha256(kind.encode())

    def hashed(leaf: Any) -> Template:
        values = leaf.detach().cpu().flatten().clone().view(torch.uint8).numpy() if is_plain(leaf) else None
        digest.update(repr(leaf).encode() if values is None else values.tobytes())
        return fixed(None)

    # Labels are left out, since random ones would make repeated inputs look distinct.
    template_of(
        [one for key, one in inputs.items() if key != "labels"] if isinstance(inputs, Mapping) else inputs, hashed
    )
    return Call(kind, function, template_of(arguments, _kept), digest.digest(), prompts)


def _kept(leaf: Any) -> Template:
    """A template for one argument, which gives each run a fresh copy if it is a tensor."""
    if not isinstance(leaf, Tensor):
        return fixed(leaf)
    copy = leaf.detach().clone()
    return lambda convert: convert(copy.clone())
