"""Lets a script that was written for a GPU run on the CPU: it is told that there is a T4, and "cuda" means "cpu".

Libraries are told the same, so that they switch on what they would on a GPU. `audience` has the exceptions.
"""

import collections
import contextlib
import functools
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fp16doctor.emulation.audience import Audience, own_code
from fp16doctor.loop import points
from fp16doctor.loop.patching import replaced, wrapped
from fp16doctor.torch_support import private

Original = Callable[..., Any]

_CARD = types.SimpleNamespace(
    name="Tesla T4 (emulated)",
    major=7,
    minor=5,
    total_memory=15 * 2**30,
    multi_processor_count=40,
    L2_cache_size=4 * 2**20,
)
_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Char", "Bool")
_NOTHING_TO_DO = (
    "synchronize",
    "set_device",
    "reset_peak_memory_stats",
    "reset_max_memory_allocated",
    "set_rng_state",
    "init",
    "ipc_collect",
    "set_per_process_memory_fraction",
)
_CUDNN_VERSION = 90100
# Kept to the end. Freeing a group joins gloo's threads under the GIL, which they need to let go of our torch mode.
_groups: list[Any] = []


@contextlib.contextmanager
def patched(is_told: Audience) -> Iterator[None]:
    """Pretend to each caller for which `is_told` holds. The others get torch's own answers."""

    def if_told(answer: Callable[..., Any]) -> Callable[..., Any]:
        def around(original: Original, *args: Any, **kwargs: Any) -> Any:
            # The caller is above this frame and that of the wrapper.
            return (answer if is_told(sys._getframe(2)) else original)(*args, **kwargs)

        return around

    stock_is_cuda: Any = Tensor.is_cuda

    def is_cuda(tensor: Tensor) -> bool:
        # A library asks this in order to pick a kernel, and must go on picking the CPU's.
        return own_code(sys._getframe(1)) or bool(stock_is_cuda.__get__(tensor))

    with contextlib.ExitStack() as undo:
        for (owner, name), value in _answers().items():
            answer = value if callable(value) else functools.partial(_constant, value)
            undo.enter_context(wrapped(owner, name, if_told(answer)))
        for owner, name, around in _wrappers():
            undo.enter_context(wrapped(owner, name, around))
        for kind in _TENSOR_TYPES:
            undo.enter_context(replaced(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor")))
        for name, stand_in in {"Event": _Event, "Stream": _Stream, "device": _Stream}.items():
            undo.enter_context(replaced(torch.cuda, name, _made_by(getattr(torch.cuda, name), if_told(stand_in))))
        undo.enter_context(replaced(torch, "Generator", _made_by(torch.Generator, _generator)))
        undo.enter_context(replaced(Tensor, "is_cuda", property(is_cuda)))
        undo.enter_context(points.AUTOCAST_INIT.around(_init_autocast))
        undo.enter_context(_CudaMeansCpu())
        yield


def on_cpu(device: Any) -> Any:
    """The CPU for any way of naming a GPU, and anything else as it is."""
    is_named = isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
    return torch.device("cpu") if is_named or type(device) is int else device


class _CudaMeansCpu(TorchFunctionMode):
    """Rewrites the device in every torch call that takes one."""

    def __torch_function__(self, func: Original, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to:
            args = (args[0], *map(on_cpu, args[1:2]), *args[2:])
        elif func is private.parse_to:
            args = (*map(on_cpu, args[:1]), *args[1:])
        elif func is Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace(".cuda", ""), *args[2:])
        if not kwargs:
            return func(*args)
        if "device" in kwargs:
            kwargs = kwargs | {"device": on_cpu(kwargs["device"])}
        return func(*args, **(kwargs | {"pin_memory": False} if kwargs.get("pin_memory") else kwargs))


class _Stream(contextlib.nullcontext[None]):
    """Stands in for a stream or a device context. On a CPU everything happens in order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return functools.partial(_constant, None)


class _Event(_Stream):
    """Stands in for a CUDA event, and times by the host's clock."""

    time = 0.0

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end.time - self.time)


def _answers() -> dict[tuple[Any, str], Any]:
    """What each question to `torch.cuda` gets: a value, or a function to call."""
    cuda = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        # As torch answers on a T4, which can store bfloat16 and has no arithmetic for it.
        "is_bf16_supported": lambda including_emulation=True: including_emulation,
        "get_device_name": _CARD.name,
        "get_device_capability": (_CARD.major, _CARD.minor),
        "get_device_properties": _CARD,
        "mem_get_info": lambda *_: (psutil.virtual_memory().available, psutil.virtual_memory().total),
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "current_stream": _Stream,
        "default_stream": _Stream,
        "stream": _Stream,
        "is_current_stream_capturing": False,
        "memory_summary": "",
        "memory_stats": lambda *_: collections.defaultdict(int),
    } | dict.fromkeys(_NOTHING_TO_DO)
    accelerator = {"is_available": True, "device_count": 1, "current_accelerator": torch.device("cuda")}
    accelerator |= dict.fromkeys(("synchronize", "set_device_index", "empty_cache", "reset_peak_memory_stats"))
    accelerator |= dict.fromkeys(("current_device_index", "memory_allocated", "max_memory_allocated"), 0)
    accelerator["get_memory_info"] = cuda["mem_get_info"]
    # Each is also reached through the submodule that defines it, as in `torch.cuda.random.get_rng_state`.
    owners = (torch.cuda, torch.cuda.random, torch.cuda.memory)
    answers: dict[tuple[Any, str], Any] = {
        (owner, name): value
        for name, value in cuda.items()
        for owner in owners
        if owner is torch.cuda or getattr(torch.cuda, name).__module__ == owner.__name__
    }
    answers |= {(torch.cuda.nvtx, name): None for name in ("range_push", "range_pop", "mark")}
    answers |= {(torch.cuda.nvtx, "range"): _Stream, (torch.backends.cudnn, "version"): _CUDNN_VERSION}
    # On a Mac, Transformers, Lightning and many scripts would take Apple's GPU first, where nothing is emulated.
    answers |= {(torch.backends.mps, name): False for name in ("is_available", "is_built")}
    answers |= {(torch.mps, "is_available"): False, (torch.mps, "device_count"): 0}
    return answers | {
        (torch.accelerator, name): value for name, value in accelerator.items() if hasattr(torch.accelerator, name)
    }


def _wrappers() -> list[tuple[Any, str, Callable[..., Any]]]:
    def unchanged(_: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor

    return [
        *((Tensor, name, unchanged) for name in ("cuda", "pin_memory", "record_stream")),
        (torch, "set_default_device", lambda original, device: original(on_cpu(device))),
        (torch, "load", _load),
        (torch.random, "fork_rng", lambda original, devices=None, *args, **kwargs: original([], *args, **kwargs)),
        (torch.nn.parallel, "data_parallel", _data_parallel),
        (torch.nn.parallel.DistributedDataParallel, "__init__", _init_ddp),
        *([(dist, "init_process_group", _init_process_group)] if dist.is_available() else []),
    ]


def _init_autocast(
    original: Original, autocast: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Make FP16 the default dtype of `autocast(x.device.type)`, as it is on the GPU that the CPU stands for."""
    is_enabled = args[0] if args else kwargs.get("enabled", True)
    is_default = dtype is None and is_enabled and device_type == "cpu" and not torch.is_autocast_enabled("cpu")
    original(autocast, device_type, torch.float16 if is_default else dtype, *args, **kwargs)


def _load(original: Original, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(file, "meta" if str(map_location) == "meta" else "cpu", *args, **kwargs)


def _data_parallel(_: Original, module: Any, inputs: Any, *args: Any, module_kwargs: Any = None, **kwargs: Any) -> Any:
    return module(*(inputs if isinstance(inputs, tuple) else (inputs,)), **(module_kwargs or {}))


def _init_ddp(
    original: Original,
    ddp: Any,
    module: Any,
    device_ids: Any = None,
    output_device: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(ddp, module, None, None, *args, **kwargs)


def _init_process_group(original: Original, backend: Any = None, *args: Any, **kwargs: Any) -> None:
    kwargs.pop("device_id", None)
    original("gloo" if "nccl" in str(backend).lower() else backend, *args, **kwargs)
    _groups.append(dist.group.WORLD)


def _generator(original: Original, device: Any = "cpu") -> Any:
    return original(on_cpu(device))


def _made_by(stock: Any, around: Callable[..., Any]) -> type:
    """A class that passes for `stock`, and whose instances come from `around(stock, ...)`."""

    class Maker(type(stock)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return around(stock, *args, **kwargs) if cls is made else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, stock) if cls is made else bool(super().__instancecheck__(instance))

    made: type = Maker(stock.__name__, (stock,), {"__module__": stock.__module__})
    return made


def _constant(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value
