"""Switches CUDA's FP16 numerics on and off for the whole process."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch

from fp16doctor.emulation import autocast_kernels, cuda_policy, device_kernels
from fp16doctor.torch_support import private

# Compiled code is cached on disk under a key that knows nothing of replaced kernels.
_CACHE_TAG = "+fp16doctor-cuda-numerics"

_lock = threading.Lock()
_users = 0
_library: torch.library.Library | None = None


@contextlib.contextmanager
def cuda_numerics(device: str = "cpu") -> Iterator[None]:
    """Emulate CUDA on a CPU; any other device keeps its own kernels. Uses may nest and overlap."""
    if device != "cpu":
        yield
        return
    _count_user(+1)
    try:
        yield
    finally:
        _count_user(-1)


def is_emulating() -> bool:
    return _users > 0


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return "CUDA emulated on the CPU"
    return f"native on {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}"


def _count_user(change: int) -> None:
    global _users, _library
    config = torch.compiler.config
    with _lock:
        _users += change
        if _users and _library is None:
            _library = _replace_kernels()
            config.cache_key_tag += _CACHE_TAG
        elif not _users and _library is not None:
            private.unregister(_library)
            _library = None
            config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "")


def _replace_kernels() -> torch.library.Library:
    replacements = []
    rules, cpu_casts = autocast_kernels.rules(), set(private.ops_with_kernel("AutocastCPU"))
    for name in sorted(cpu_casts | set(rules)):
        op = _op(name)
        stock = torch.library.get_kernel(op, "AutocastCPU") if name in cpu_casts else None
        replacements.append((name, "AutocastCPU", autocast_kernels.kernel(op, rules.get(name), stock)))
    for name in sorted(cuda_policy.FP32_INSIDE | cuda_policy.NO_KERNEL):
        op = _op(name)
        make = device_kernels.missing if name in cuda_policy.NO_KERNEL else device_kernels.fp32_inside
        replacements.append((name, "CPU", make(op, torch.library.get_kernel(op, "CPU"))))

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name, key, replacement in replacements:
            library.impl(name, replacement, key, with_keyset=True, allow_override=True)
    return library


def _op(name: str) -> private.Op:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")
