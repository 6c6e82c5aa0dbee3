"""Keeps the weights that no call has reached consistent with the others, though their ops were never seen."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from torch import nn

from fp16doctor.export.trace import Cause, Trace, combined, of_weight
from fp16doctor.export.weights import Weights
from fp16doctor.records.profile import Site

_COLLECTIONS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Unreached(NamedTuple):
    """The names of the weights that no call has read."""

    # Those that take the factor of their counterparts in the same list, as an idle expert does.
    like_others: list[str]
    unchanged: list[str]


def constrain(trace: Trace, model: nn.Module, weights: Weights) -> Unreached:
    """Add equations to `trace` for the weights that no call has read, and return their names.

    One with counterparts in the same list or dict takes their factor, also if it is a buffer, such as a running mean.
    Any other parameter keeps its values. So does every tensor that the nearest module around it that ran has handled,
    since on another path that module could pass any of them to the weight, or add the weight's result to them.
    """
    offsets, found = dict(trace.reads), Unreached([], [])
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        if (number := weights.numbers.get(name)) is None or _is_reached(name, number in offsets, trace, model, weights):
            continue
        if likes := _likes(name, model, weights, offsets):
            found.like_others.append(name)
            trace.reads.add((number, offsets[likes[0]]))
            cause = Cause(Site(module=_parent(name)), f"{name} was never used, and follows its like", is_pin=False)
            for other in (number, *likes[1:]):
                trace.require_zero(combined((1, of_weight(other)), (-1, of_weight(likes[0]))), cause)
            continue
        if not isinstance(tensor, nn.Parameter):
            continue
        found.unchanged.append(name)
        module = next(one for one in _ancestors(name) if one in trace.in_hand or not one)
        cause = Cause(Site(module=module), f"no batch reached {name}, which may meet it here. Add one that does")
        # Zeros that are added to a value, as an untrained mask token is, fit it at any size.
        is_neutral = module == _parent(name) and number not in offsets and not tensor.any()
        for exponent in (of_weight(number), *(() if is_neutral else trace.in_hand.get(module, ()))):
            trace.require_zero(exponent, cause)
    return found


def _is_reached(name: str, is_read: bool, trace: Trace, model: nn.Module, weights: Weights) -> bool:
    """Whether the weight was used under this name.

    A tied weight may have been read under another name only, as an embedding is while its output layer is idle.
    """
    owner, others = _parent(name), [_parent(one) for one in weights.tied[weights.numbers[name]] if one != name]
    if not is_read or owner in trace.in_hand or not (running := [one for one in others if one in trace.in_hand]):
        return is_read
    # A model may hold a spare module for the table that its parts share.
    is_spare = any(isinstance(model.get_submodule(one), type(model.get_submodule(owner))) for one in running)
    return is_spare and _parent(owner) in trace.in_hand


def _likes(name: str, model: nn.Module, weights: Weights, read: Container[int]) -> list[int]:
    """The numbers of this weight's counterparts that were read.

    These are the same weight in other members, of the same class, of the nearest list or dict that has any.
    """
    for path in _ancestors(name):
        if isinstance(collection := model.get_submodule(path), _COLLECTIONS):
            prefix = f"{path}." * bool(path)
            key, dot, rest = name.removeprefix(prefix).partition(".")
            members = dict([*collection.named_children(), *collection.named_parameters(recurse=False)])
            others = (one for one in members if one != key and type(members[one]) is type(getattr(collection, key)))
            numbers = (weights.numbers.get(f"{prefix}{other}{dot}{rest}") for other in others)
            if found := [number for number in numbers if number is not None and number in read]:
                return found
    return []


def _ancestors(name: str) -> Iterator[str]:
    """The names of the modules around a parameter, from the innermost to the model itself, which is ""."""
    while name:
        yield (name := _parent(name))


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
