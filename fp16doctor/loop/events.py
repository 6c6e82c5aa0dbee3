"""What a `Loop` tells its listeners."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from fp16doctor.torch_support.frames import Line
from fp16doctor.torch_support.tensors import weights_of

Subject = TypeVar("Subject")


class Call(Generic[Subject]):
    """A call into torch that is about to be made. A listener makes it with `proceed`, and returns its result."""

    def __init__(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.original, self.args, self.kwargs = original, args, kwargs
        self.listeners: Iterator[Callable[[Any], Any]] = iter(())

    @property
    def subject(self) -> Subject:
        """The object whose method is called."""
        subject: Subject = self.args[0]
        return subject

    def proceed(self) -> Any:
        """Hand the call to the next listener, or after the last to torch, with `args` and `kwargs` as they are now."""
        listener = next(self.listeners, None)
        return self.original(*self.args, **self.kwargs) if listener is None else listener(self)

    def argument(self, position: int, *names: str) -> Any:
        """An argument, whether it was given by position or by one of these names. None if it was left out."""
        given = [*self.args[position : position + 1], *(self.kwargs[name] for name in names if name in self.kwargs)]
        return given[0] if given else None

    def replace(self, position: int, name: str, value: Any) -> None:
        """Change an argument, whether it was given by position or by name."""
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs[name] = value


class ModuleCall(Call[nn.Module]):
    """A module is called from outside any model. `model` is the one that it belongs to, and None for a criterion."""

    model: nn.Module | None = None


class InnerCall(Call[nn.Module]):
    """A module is called from inside a model."""


class Conversion(Call[nn.Module]):
    """`to`, `half` or `float` converts a module."""


class Pickling(Call[nn.Module]):
    """A module is asked how to pickle or copy it. The third part of the answer is its state."""


class CustomFunction(Call[type]):
    """An `autograd.Function` is applied."""


class Checkpoint(Call[Any]):
    """`torch.utils.checkpoint.checkpoint(function, *args)`, which notes the autocast state for its second run."""


class Backward(Call[Any]):
    """A backward pass, by `loss.backward()` or `torch.autograd.backward`."""

    @property
    def outputs(self) -> Sequence[Any]:
        """The tensors that the pass starts from."""
        return _as_sequence(self.argument(0, "tensors"))

    @property
    def seeds(self) -> Sequence[Tensor | None]:
        """The gradients that it starts from. A scalar loss needs none."""
        return _as_sequence(self.argument(1, "gradient", "grad_tensors"))

    @property
    def creates_graph(self) -> bool:
        return bool(self.argument(3, "create_graph"))


class Grad(Call[Any]):
    """`torch.autograd.grad(outputs, inputs)`."""

    @property
    def outputs(self) -> Sequence[Any]:
        """The tensors that the pass starts from."""
        return _as_sequence(self.argument(0, "outputs"))

    @property
    def seeds(self) -> Sequence[Tensor | None]:
        """The gradients that it starts from. A scalar loss needs none."""
        return _as_sequence(self.argument(2, "grad_outputs"))

    @property
    def creates_graph(self) -> bool:
        return bool(self.argument(4, "create_graph"))


class GradientHook(Call[Tensor]):
    """`tensor.register_hook(hook)`."""


class AccumulationHook(Call[Tensor]):
    """`weight.register_post_accumulate_grad_hook(hook)`."""


class ModuleGradientHooks(Call[Any]):
    """A module's full backward hooks are set up for one call. The arguments end with its hooks and its pre-hooks."""


class RetainGradient(Call[Tensor]):
    """`tensor.retain_grad()`."""


class Interpolation(Call[Any]):
    """`lerp(start, end, weight)` in any of its forms. `start` and `end` are tensors, or lists of them."""


class AnomalyMode(Call[bool]):
    """Anomaly detection is switched on or off."""


class Printing(Call[Tensor]):
    """A tensor is turned into text."""


class ToNumpy(Call[Tensor]):
    """`tensor.numpy()`, which `np.asarray` calls too."""


class NewScaler(Call[GradScaler]):
    """A GradScaler is initialised."""


class Scale(Call[GradScaler]):
    """`scaler.scale(outputs)`."""


class Unscale(Call[GradScaler]):
    """`scaler.unscale_(optimizer)`."""


class ScalerStep(Call[GradScaler]):
    """`scaler.step(optimizer)`."""


class ScalerUpdate(Call[GradScaler]):
    """`scaler.update()`."""


class ScaleRead(Call[GradScaler]):
    """`scaler.get_scale()`."""


class NewOptimizer(Call[Optimizer]):
    """An optimizer is initialised."""


class NewDdp(Call[nn.Module]):
    """`DistributedDataParallel(module)` is initialised."""


class JoinEnds(Call[nn.parallel.DistributedDataParallel]):
    """Every rank has run out of batches under DDP's `join()`, and the model is about to be made equal on all."""


class LogRow(Call[Any]):
    """Trainer or Lightning logs a dict of numbers."""


class SchedulerStep(Call[Any]):
    """`scheduler.step()`."""


@dataclass(eq=False)
class Block:
    """An autocast block is about to open. A listener may open a context in its place, and leave it in `stand_in`."""

    autocast: torch.autocast
    # None if the block switches autocast off.
    dtype: torch.dtype | None
    line: Line
    # Whether fp16doctor's own code opened it, as a precision map does.
    is_ours: bool
    calls_a_model: bool = False
    stand_in: ExitStack | None = None


@dataclass
class BlockEnds:
    """An autocast block is about to close."""

    block: Block


@dataclass
class _Step:
    optimizer: Optimizer

    @property
    def weights(self) -> list[Tensor]:
        """The optimizer's weights."""
        return weights_of(self.optimizer)


@dataclass
class StepBegins(_Step):
    """An optimizer is about to step. A listener may replace `closure`."""

    closure: Callable[[], Any] | None


@dataclass
class StepEnded(_Step):
    """An optimizer has stepped."""


def _as_sequence(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value]
