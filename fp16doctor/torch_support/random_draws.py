"""Makes an FP32 run and an FP16 run draw the same random numbers."""

import functools
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fp16doctor.formats import HALF
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import narrow, widen
from fp16doctor.torch_support.trees import map_tensors, tensors_in

# The random ops whose draws depend on the dtype of their result.
SAMPLERS = frozenset({
    "bernoulli", "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "multinomial", "native_dropout",
    "normal", "normal_", "poisson", "rand", "rand_like", "randn", "randn_like", "uniform_",
})  # fmt: skip


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class RandomState:
    """A snapshot of Python's, NumPy's and torch's global generators, and of any further `generators`."""

    def __init__(self, generators: Sequence[Any] = (), only_torch: bool = False) -> None:
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        others = () if only_torch else (random, np.random)
        everyone: tuple[Any, ...] = (torch.default_generator, *on_gpus, *others, *generators)
        self._states = [(one, _shared(_state_of(one))) for one in everyone if not isinstance(one, random.SystemRandom)]

    def __reduce__(self) -> tuple[Any, ...]:
        """Only torch's global generators are pickled, by their devices."""
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        states = {str(one.device): state for one, state in self._states if one in (torch.default_generator, *on_gpus)}
        return _with_states, (states,)

    def restore(self) -> None:
        for generator, state in self._states:
            if isinstance(generator, torch.Generator):
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = pickle.loads(state)
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(pickle.loads(state))


def _with_states(states: dict[str, bytes]) -> RandomState:
    loaded = RandomState(only_torch=True)
    loaded._states = [(one, states.get(str(one.device), own)) for one, own in loaded._states]
    return loaded


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        with private.without_modes():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps((getattr(generator, "getstate", None) or generator.get_state)())


@functools.lru_cache(maxsize=16)
def _shared(state: bytes) -> bytes:
    """Intern a generator's state. A tape keeps a state for each call, and few calls draw anything."""
    return state


def draw_in_fp32(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one of SAMPLERS so that it draws what the FP32 run drew, rounded."""
    asked = kwargs.get("dtype")
    is_half = asked == HALF.dtype if asked else any(tensor.dtype == HALF.dtype for tensor in tensors_in(args))
    if not is_half:
        return op(*args, **kwargs)
    result = op(*map_tensors(widen, args), **(kwargs | {"dtype": torch.float32} if asked else kwargs))
    return (
        args[0].copy_(result) if private.mutates(op) else map_tensors(lambda drawn: narrow(drawn, HALF.dtype), result)
    )
