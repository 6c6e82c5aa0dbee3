"""Every function of torch that fp16doctor steps into, apart from the emulation's pretended GPU."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint, hooks

from fp16doctor.loop.patching import Point, SharedPatch
from fp16doctor.torch_support import private

# What a training loop does. `Loop` turns these calls into events.
MODULE_CALL = Point(nn.Module, "__call__")
MODULE_CONVERSION = Point(*private.MODULE_CONVERSION)
WEIGHT_SWAP = Point(*private.WEIGHT_SWAP)
MODULE_PICKLING = Point(nn.Module, "__reduce_ex__")
MODULE_LOADING = Point(nn.Module, "load_state_dict")
CUSTOM_FUNCTION = Point(torch.autograd.Function, "apply")
CHECKPOINT = Point(checkpoint, "checkpoint")
AUTOCAST_INIT = Point(torch.autocast, "__init__")
AUTOCAST_ENTER = Point(torch.autocast, "__enter__")
AUTOCAST_EXIT = Point(torch.autocast, "__exit__")
BACKWARD = (Point(Tensor, "backward"), Point(torch.autograd, "backward"))
GRAD = Point(torch.autograd, "grad")
REGISTER_HOOK = Point(Tensor, "register_hook")
ACCUMULATION_HOOK = Point(Tensor, "register_post_accumulate_grad_hook")
MODULE_GRADIENT_HOOKS = Point(hooks.BackwardHook, "__init__")
RETAIN_GRADIENT = Point(Tensor, "retain_grad")
TENSOR_REPR = Point(Tensor, "__repr__")
ANOMALY_MODE = Point(torch, "set_anomaly_enabled")
DDP_INIT = Point(nn.parallel.DistributedDataParallel, "__init__")
DDP_JOIN_END = Point(*private.DDP_JOIN_END)
SCALER_INIT = Point(torch.amp.GradScaler, "__init__")
OPTIMIZER_INIT = Point(torch.optim.Optimizer, "__init__")

# Where a trainer logs a row: the module, which may never be imported, the class and the method.
_LIGHTNINGS_LOG = "trainer.connectors.logger_connector.logger_connector"
TRAINERS_LOGS = (
    ("transformers.trainer", "Trainer", "log"),
    (f"lightning.pytorch.{_LIGHTNINGS_LOG}", "_LoggerConnector", "log_metrics"),
    (f"pytorch_lightning.{_LIGHTNINGS_LOG}", "_LoggerConnector", "log_metrics"),
)

# What a replay of a step needs, to run it in one precision and compare it with another.
LINEAR = Point(nn.functional, "linear")
ATTENTION = Point(nn.functional, "scaled_dot_product_attention")
PARALLEL_APPLY = Point(importlib.import_module("torch.nn.parallel.data_parallel"), "parallel_apply")
REPLICATE = Point(*private.REPLICATION)
COND = Point(*private.cond_op())
# How scores leave torch for a solver, such as SciPy's Hungarian matching. `np.asarray` calls `numpy`.
LEAVING_TORCH = {name: Point(Tensor, name) for name in ("numpy", "tolist")}
# How an EMA of the weights begins.
TENSOR_CLONE = Point(Tensor, "clone")
TENSOR_DEEPCOPY = Point(Tensor, "__deepcopy__")
# How one is updated.
INTERPOLATION = tuple(Point(*place) for place in ((Tensor, "lerp_"), (Tensor, "lerp"), (torch, "lerp"), *private.LERPS))
AVERAGING = (
    *INTERPOLATION,
    *(Point(Tensor, name) for name in ("add_", "mul_", "__imul__", "mul", "__mul__", "__rmul__", "sub", "__sub__")),
    *(Point(*place) for place in private.LIST_ARITHMETIC),
)
_SET_AUTOCAST = Point(torch, "set_autocast_enabled")

_method = functools.cache(Point)
# Makes one use of some points out of any number of overlapping ones.
shared = SharedPatch


def methods(cls: Any, name: str) -> list[Point]:
    """A method of a scaler or a scheduler, and each override of it in the subclasses that exist by now."""
    overrides = [point for subclass in cls.__subclasses__() for point in methods(subclass, name)]
    return [_method(cls, name), *overrides] if name in vars(cls) else overrides


def autocast_left_off() -> contextlib.AbstractContextManager[None]:
    """Make every `with autocast(...)` inside this do nothing."""

    def stay_off(original: Callable[..., None], *device_and_enabled: Any) -> None:
        original(*device_and_enabled[:-1], False)

    return _SET_AUTOCAST.around(stay_off)
