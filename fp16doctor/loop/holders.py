"""Recognises a module that only holds a model: a trainer's wrapper, or a loss that calls the model itself.

Such a holder is a part of the loop's own code. A map's names start from the network inside it.
"""

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

from fp16doctor.torch_support import private
from fp16doctor.torch_support.frames import users_frames
from fp16doctor.torch_support.wrappers import networks_in, without_wrappers

_SPEAKS_OF_A_LOSS = re.compile("loss|criteri|objective|entropy", re.IGNORECASE)


def set_up_by_a_trainer(module: nn.Module) -> list[nn.Module]:
    """The networks inside `module` that a trainer has taken for its models, if they have most of its weights."""
    if _is_prepared(module):
        return []
    networks = list({id(one): one for one in _set_up_within(module)}.values())
    return networks if 2 * sum(map(_size, networks)) > _size(module) else []


def under_a_loss(module: nn.Module) -> list[nn.Module]:
    """The one network that trains in `module`, if that computes a loss and the script also keeps the network by itself.

    Any other weights in it must be a copy's, such as an EMA or a frozen reference.
    """
    networks = networks_in(module)
    if _is_prepared(module) or len(set(map(_size, networks))) != 1:
        return []
    variables = [pair for frame in users_frames() for pair in _modules_seen_from(frame)]
    kept = [one for one in networks if _trains(one) and any(value is one for _, value in variables)]
    names = [name for name, value in variables if value is module]
    return kept if len(kept) == 1 and _computes_a_loss(module, names) else []


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's local variables.

    Before Python 3.13, reading them leaves a snapshot on the frame, which would keep alive what the script deletes.
    """
    snapshot, code = frame.f_locals, frame.f_code
    variables = dict(snapshot)
    # A fourth reference would be the script's own, from `locals()`.
    if type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def _computes_a_loss(module: nn.Module, names: list[str]) -> bool:
    """Guess whether the module returns a loss, from the names in and around it, since it has not run yet."""
    caller = next((frame for frame in users_frames() if variables_of(frame).get("self") is not module), None)
    words = [type(module).__name__, *names, *_names_in(type(module).forward), _result_name(caller) if caller else ""]
    return _SPEAKS_OF_A_LOSS.search(" ".join(words)) is not None


def _set_up_within(module: nn.Module) -> Iterator[nn.Module]:
    if _saves_a_childs_state(module) and len(networks := networks_in(module)) == 1:
        yield from networks
        return
    for child in module.children():
        yield from [without_wrappers(child)] if _is_prepared(child) else _set_up_within(child)


def _saves_a_childs_state(module: nn.Module) -> bool:
    """Whether its `state_dict` is a child's, as with Fabric's wrapper. Calling it could start a collective."""
    names = _names_in(type(module).state_dict) if type(module).state_dict is not nn.Module.state_dict else set()
    return "state_dict" in names and "super" not in names and not names.isdisjoint(private.children(module))


def _names_in(function: Any) -> set[str]:
    """The variables, globals and attributes that a function's code mentions."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set() if code is None else {*code.co_names, *code.co_varnames}


def _is_prepared(module: nn.Module) -> bool:
    """Whether Accelerate has prepared it. Under DDP, the module itself has only the mark of its autocast."""
    return not vars(module).keys().isdisjoint({"_is_accelerate_prepared", "_original_forward"})


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _modules_seen_from(frame: FrameType) -> Iterator[tuple[str, nn.Module]]:
    """The frame's variables, and in a method of a trainer class also the attributes of `self`."""
    variables = variables_of(frame)
    attributes = getattr(variables.get("self"), "__dict__", {})
    for name, value in (*variables.items(), *frame.f_globals.items(), *attributes.items()):
        # By type, since `isinstance` would wake a lazy proxy.
        if issubclass(type(value), nn.Module):
            yield name, without_wrappers(value)


def _result_name(frame: FrameType) -> str:
    """The variable that takes the result of the call which this frame is making, or the first of several."""
    later = (one for one in dis.get_instructions(frame.f_code) if one.offset > frame.f_lasti)
    first = next((one for one in later if one.opname not in ("UNPACK_SEQUENCE", "EXTENDED_ARG")), None)
    return str(first.argval) if first is not None and first.opname.startswith("STORE_") else ""
