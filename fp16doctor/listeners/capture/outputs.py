"""Makes a tape of code that leads to no loss, such as a sampler or a metric. Its outputs are what is compared."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fp16doctor.listeners.capture.tape import Call, Key, Results, Tape

# A model's later results are its caches and hidden states.
_MOST_RESULTS = 2
# Calls that only pass values on, and are not counted as a source of rounding error.
_MOVES = frozenset({"detach", "to", "cpu", "clone", "contiguous", "view", "reshape", "__get__", "__getitem__"})


def last_calls(calls: Sequence[Call]) -> list[Call]:
    """The calls whose results no other call reads, latest first. The script prints, saves or keeps those results."""
    read = {one for call in calls for one in call.inputs}
    return [call for call in reversed(calls) if call not in read]


def output_calls(last: Iterable[Call]) -> list[Call]:
    """Walk back from `last` to the nearest model calls or large float results. A token or a mean shows too little."""
    found, seen, waiting = list[Call](), set[Call](), list(last)[::-1]
    while waiting:
        if (call := waiting.pop()) not in seen and call.follows_a_model:
            seen.add(call)
            if call.is_large or (call.models and call.floats):
                found.append(call)
            else:
                waiting += call.inputs
    return found


def tape_of_outputs(outputs: Sequence[Call], also_run: Sequence[Call] = ()) -> Tape:
    """A tape whose result is a list of the tensors that `outputs` give. It replays `also_run` too."""
    keys = [(call, key) for call in outputs for key in call.floats[:_MOST_RESULTS]]
    return Tape(Call(list, functools.partial(_results_at, keys), [*outputs, *also_run], with_grad=False))


def rounds(call: Call) -> bool:
    """Whether this call can add an error of its own."""
    return bool(call.models) or (call.dtype == torch.float16 and getattr(call.function, "__name__", "") not in _MOVES)


def _results_at(keys: list[tuple[Call, Key]], results: Results) -> tuple[Any, dict[str, Any]]:
    return ([results[key] for key in keys if key in results],), {}
