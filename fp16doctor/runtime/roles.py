"""Gives a module a role, which decides the precision of each call to it.

Under `apply` a role acts through a subclass that looks like the module's own class, and so goes into copies and
pickles. Under `run` it acts through `nn.Module.__call__`, and the module keeps its class.
"""

import contextlib
import copyreg
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.loop import points
from fp16doctor.runtime import regions, rescaling
from fp16doctor.runtime.arguments import Arguments, Call, prepare_for_compiling
from fp16doctor.runtime.swaps import Runner
from fp16doctor.torch_support import private
from fp16doctor.torch_support.adapters import is_adapter_layer
from fp16doctor.torch_support.tensors import widen
from fp16doctor.torch_support.trees import map_tensors

_KEY = "_fp16doctor_role"
_ENTRY = "_fp16doctor_entry"
_FACTORS = rescaling.ATTRIBUTE
_RUNNERS: dict[str | None, Runner] = {
    None: regions.run_unchanged,
    "fp32": regions.run_fp32,
    "fp16": regions.run_fp16,
    "fp32-weights": regions.run_fp32_weights,
    # Only models that were pickled in format 1 have this one.
    "widened-weights": regions.run_fp32_weights,
    "half": regions.run_half,
    "half-weights": regions.run_half_weights,
    "narrowing": regions.run_narrowing,
    "fp32-in-bf16": functools.partial(regions.run_fp32, half=torch.bfloat16),
    # For a model's root, which must bring bfloat16 to DataParallel's threads.
    "root-in-bf16": regions.run_unchanged,
    "bf16": functools.partial(regions.run_fp16, half=torch.bfloat16),
    "narrowing-to-bf16": functools.partial(regions.run_narrowing, half=torch.bfloat16),
    "narrowing-fp32": functools.partial(regions.run_narrowing, from_fp32=True),
    "narrowing-fp32-to-bf16": functools.partial(regions.run_narrowing, half=torch.bfloat16, from_fp32=True),
}
_IN_BF16 = {"fp32": "fp32-in-bf16", "fp16": "bf16"} | {one: f"{one}-to-bf16" for one in ("narrowing", "narrowing-fp32")}
_HAS_ROLES = "_fp16doctor_has_roles"
_OBSERVER = "_fp16doctor_observer"
# While modules keep their classes, this is set on each that has any of the above.
_IS_NOTED = "_fp16doctor_is_noted"
# While modules keep their classes, this holds the set of those that have been given anything.
_unchanged_classes: list[WeakIdKeyDictionary] = []


@contextlib.contextmanager
def keeping_classes() -> Iterator[None]:
    """Leave the class of each module that gets a role inside this. At the end, it gets its subclass after all."""
    prepare_for_compiling()
    with contextlib.ExitStack() as undo:
        for key in (_KEY, _ENTRY, _FACTORS, _OBSERVER, _IS_NOTED):
            setattr(nn.Module, key, None)
            undo.callback(delattr, nn.Module, key)
        undo.enter_context(private.dynamo_follows_module_calls())
        undo.enter_context(points.MODULE_CALL.around(_call_if_governed))
        _unchanged_classes.append(governed := WeakIdKeyDictionary())
        try:
            yield
        finally:
            _unchanged_classes.pop()
            undo.close()
            for module in list(governed):
                vars(module).pop(_OBSERVER, None)
                vars(module).pop(_IS_NOTED, None)
                if not vars(module).keys().isdisjoint((_KEY, _ENTRY, _FACTORS)):
                    _give_subclass(module)


def observe(module: nn.Module, before: Callable[..., None], after: Callable[..., None]) -> Callable[[], None]:
    """Like a forward pre-hook with keywords and a forward hook. Gives the function that removes them.

    While classes are kept they are no hooks, which TorchScript would try to compile and a script could see.
    """
    if _unchanged_classes:
        _set(module, _OBSERVER, (before, after))
        return functools.partial(_set, module, _OBSERVER, None)
    undo = contextlib.ExitStack()
    undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    undo.enter_context(module.register_forward_hook(after))
    return undo.close


def role_of(module: nn.Module) -> str | None:
    """The module's role, or None if it runs as its caller does."""
    return vars(module).get(_KEY)


def is_governed(module: nn.Module) -> bool:
    """Whether a map has given the module a role or factors."""
    return _KEY in vars(module) or _FACTORS in vars(module)


def assign(module: nn.Module, role: str | None, dtype: str = "fp16") -> None:
    """Give the module a role, in its form for this dtype. None takes its role away."""
    _set(module, _KEY, _IN_BF16.get(role or "", role) if dtype == "bf16" else role)


def set_factors(module: nn.Module, factors: rescaling.Factors | None) -> None:
    """Give the module the factors of a `rescale` entry. None takes them away."""
    _set(module, _FACTORS, factors)


class Entry:
    """A context for every call of a model, for trainers whose loops open none. A copy of the model has none."""

    def __init__(self, context: Callable[[], Any] | None = None) -> None:
        self.context = context

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, ()


def set_entry(module: nn.Module, entry: Entry | None) -> None:
    """Have each call of the module open this context. None ends that."""
    _set(module, _ENTRY, entry)


def has_entry(module: nn.Module) -> bool:
    """Whether each call of the module opens a context."""
    return _ENTRY in vars(module)


def release(module: nn.Module) -> None:
    """Take away all that a map has given this module."""
    for key in (_KEY, _ENTRY, _FACTORS):
        _set(module, key, None)


def _set(module: nn.Module, key: str, value: object) -> None:
    cls: Any = type(module)
    attributes = vars(module)
    if value is not None:
        attributes[key] = value
        if hasattr(cls, "get_base_layer"):
            _follow_merges()
        if _unchanged_classes:
            _unchanged_classes[-1][module], attributes[_IS_NOTED] = None, True
        else:
            _give_subclass(module)
        return
    attributes.pop(key, None)
    if attributes.keys().isdisjoint((_KEY, _ENTRY, _FACTORS, _OBSERVER)):
        attributes.pop(_IS_NOTED, None)
    # Beneath a class of FSDP's or of a parametrization's, ours stays, and does nothing.
    if _HAS_ROLES in vars(cls) and attributes.keys().isdisjoint((_KEY, _ENTRY, _FACTORS)):
        object.__setattr__(module, "__class__", cls.__bases__[0])


def _give_subclass(module: nn.Module) -> None:
    cls: Any = type(module)
    if hasattr(cls, _HAS_ROLES):
        return
    if parametrize.is_parametrized(module):
        # `remove_parametrizations` expects its own class on top.
        cls.__bases__ = (_with_roles(cls.__bases__[0]),)
    else:
        object.__setattr__(module, "__class__", _with_roles(cls))


def _call_if_governed(call: Call, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call under the module's role, if it has one. All modules' calls come here, so it must be quick."""
    if module._fp16doctor_is_noted is None:
        return call(module, *args, **kwargs)
    if module._fp16doctor_observer is not None:
        call = functools.partial(_observed, call)
    is_plain = module._fp16doctor_role is None and module._fp16doctor_entry is None
    if (is_plain and module._fp16doctor_factors is None) or hasattr(type(module), _HAS_ROLES):
        return call(module, *args, **kwargs)
    return _call_governed(call, module, (args, kwargs))


def _observed(call: Call, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    before, after = module._fp16doctor_observer
    before(module, args, kwargs)
    result = call(module, *args, **kwargs)
    after(module, args, result)
    return result


def _call_governed(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    context = _entry_context(module)
    if context is None and not private.is_replica(module):
        return _run(call, module, arguments)
    half = torch.bfloat16 if (getattr(module, _KEY) or "").endswith("bf16") else torch.float16
    with (
        regions.on_replica_thread(half) if private.is_replica(module) else contextlib.nullcontext(),
        context() if context else contextlib.nullcontext(),
    ):
        result = _run(call, module, arguments)
    return map_tensors(widen, result) if context else result


@functools.cache
def _with_roles(base: type[nn.Module]) -> type[nn.Module]:
    # `__call__`, not `forward`: trainers read forward's signature, and Accelerate replaces it on the instance.
    def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _call_governed(base.__call__, self, (args, kwargs))

    def __reduce_ex__(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        # The checkpoints of `run` must load without fp16doctor.
        return reduced_as(base, state) if _unchanged_classes else (rebuild, (base,), state)

    if hasattr(base, "get_base_layer"):
        _follow_merges()
    # Transformers looks a model up by its class's printed name.
    looks = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    members: dict[str, Any] = {
        "__call__": __call__,
        "__reduce_ex__": __reduce_ex__,
        _HAS_ROLES: True,
        _KEY: None,
        _ENTRY: None,
        _FACTORS: None,
    }
    if inspect.isfunction(generate := getattr(base, "generate", None)):
        members["generate"] = _under_entry(generate)
    # A lazy layer changes its own class after its first call.
    if (initialised := getattr(base, "cls_to_become", None)) is not None:
        members["cls_to_become"] = _with_roles(initialised)
    metaclass: Any = type(base)
    subclass: type[nn.Module] = metaclass(base.__name__, (base,), looks | members)
    return subclass


@functools.cache
def _follow_merges() -> None:
    """Have an adapter layer's factors go to the layer inside it, whenever that takes its place, as after a merge.

    The hook stays for the rest of the process, since copies and pickles of a model keep their factors too.
    """

    def hand_down(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
        adapter: Any = private.child(parent, name)
        if layer is None or not is_adapter_layer(adapter) or adapter.get_base_layer() is not layer:
            return
        if factors := vars(adapter).get(_FACTORS):
            set_factors(layer, rescaling.after_merging(factors, vars(layer).get(_FACTORS, {})))

    nn.modules.module.register_module_module_registration_hook(hand_down)


def _run(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    runner, factors = _RUNNERS[getattr(module, _KEY)], getattr(module, _FACTORS)
    return (
        runner(call, module, arguments) if factors is None else rescaling.run(factors, runner, call, module, arguments)
    )


def _entry_context(module: nn.Module) -> Callable[[], Any] | None:
    entry: Entry | None = getattr(module, _ENTRY)
    return None if entry is None else entry.context


def _under_entry(method: Callable[..., Any]) -> Callable[..., Any]:
    """Open the model's Entry around `generate`, which calls parts of the model and not the model itself."""

    @functools.wraps(method)
    def entered(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with (_entry_context(self) or contextlib.nullcontext)():
            return method(self, *args, **kwargs)

    return entered


def reduced_as(cls: type, state: Any) -> tuple[Any, ...]:
    """What `object.__reduce_ex__` gives for an instance of `cls` with this state."""
    return copyreg._reconstructor, (cls, object, None), state  # type: ignore[attr-defined]


def rebuild(base: Any) -> nn.Module:
    """Make an empty module that can have a role, for unpickling. Pickled models name this, so it cannot move."""
    prepare_for_compiling()
    return object.__new__(_with_roles(base))
