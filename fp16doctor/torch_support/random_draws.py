"""The same random draws in an FP32 run and an FP16 run."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fp16doctor.formats import HALF
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import narrow, widen
from fp16doctor.torch_support.trees import map_tensors, tensors_in

# Their draws depend on the dtype that they fill.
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
    """Python's, NumPy's and torch's generators as they are now, and any of GENERATORS that a model holds itself."""

    def __init__(self, generators: Sequence[Any] = ()) -> None:
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        everyone = (random, np.random, torch.default_generator, *on_gpus, *generators)
        self._restorers = [_restorer(one) for one in everyone if not isinstance(one, random.SystemRandom)]

    def restore(self) -> None:
        for restore in self._restorers:
            restore()


def _restorer(generator: Any) -> Callable[[], None]:
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if generator is random or isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())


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
