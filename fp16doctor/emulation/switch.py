"""Switches the emulation of CUDA on and off, for the whole process."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from fp16doctor.emulation import (
    audience,
    autocast_kernels,
    cuda_devices,
    cuda_policy,
    cuda_spellings,
    cuda_trainers,
    device_kernels,
)
from fp16doctor.emulation.dtypes import also_emulating
from fp16doctor.errors import InputError
from fp16doctor.loop.patching import SharedPatch
from fp16doctor.torch_support import private

# Compiled code is cached on disk under a key that knows nothing of replaced kernels.
_CACHE_TAG = "+fp16doctor-cuda-numerics-3"


@contextlib.contextmanager
def cuda_numerics(device: str | None = None, dtype: torch.dtype = torch.float16) -> Iterator[None]:
    """Give the CPU the FP16 numerics of CUDA, unless `device`, where the model is known to run, is another.

    Code that names CUDA acts on the CPU too, if there is no GPU that it could mean.
    """
    with contextlib.ExitStack() as undo:
        # With a GPU, and no word that the model is on the CPU, an older torch does without.
        if device == "cpu" or (device is None and (can_emulate() or not has_gpu())):
            undo.enter_context(_kernels)
            undo.enter_context(also_emulating(dtype))
            undo.enter_context(cuda_means_cpu(device))
        yield


@contextlib.contextmanager
def as_on_a_gpu(device: str | None, is_told: audience.Audience = audience.whole_script) -> Iterator[None]:
    """Give a whole script CUDA's numerics, and pretend that there is a GPU if there is none or `device` is "cpu"."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(cuda_numerics("cpu" if device == "cpu" else None))
        if pretends_gpu(device):
            undo.enter_context(cuda_devices.patched(is_told))
            undo.enter_context(cuda_trainers.patched())
        yield


def cuda_means_cpu(device: str | None = None) -> contextlib.AbstractContextManager[None]:
    """Make a CUDA autocast or scaler act on the CPU, and replace no kernel.

    It is for importing a file, since its `@autocast("cuda")` decorators are made at that moment.
    """
    return _spellings if pretends_gpu(device) else contextlib.nullcontext()


def pretends_gpu(device: str | None) -> bool:
    """Whether the CPU stands in for the GPU that the user's code asks for."""
    return device == "cpu" or not has_gpu()


def has_gpu() -> bool:
    """Whether there is a real CUDA device.

    `is_available` would start the driver, which then ignores a script's own CUDA_VISIBLE_DEVICES.
    """
    return torch.cuda.device_count() > 0


def can_emulate() -> bool:
    """Whether this torch lets a kernel be wrapped, as it does from 2.9."""
    return hasattr(torch.library, "get_kernel")


def is_emulating() -> bool:
    """Whether the CPU's kernels are replaced at this moment."""
    return _kernels.users > 0


def describe(device: torch.device) -> str:
    """Say in a phrase where a run's numerics come from."""
    if device.type == "cpu":
        return "CUDA emulated on the CPU"
    return f"native on {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}"


@contextlib.contextmanager
def _kernels_replaced() -> Iterator[None]:
    if not can_emulate():
        raise InputError(
            f"Emulating CUDA on a CPU needs torch 2.9 or later, and this is {torch.__version__}. "
            "On a GPU it is not needed."
        )
    library, config = torch.library.Library("aten", "IMPL"), torch.compiler.config
    replacements = _replacements()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name, key, replacement in replacements:
            library.impl(name, replacement, key, with_keyset=True, allow_override=True)
    config.cache_key_tag += _CACHE_TAG
    try:
        yield
    finally:
        private.unregister(library)
        # Or code that is compiled later would look for an autograd kernel that has gone, and get no gradient.
        for name, _, _ in replacements:
            private.forget_dispatch(_op(name))
        config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "")


def _replacements() -> list[tuple[str, str, device_kernels.Kernel]]:
    replacements = []
    rules, cpu_casts = autocast_kernels.rules(), set(private.ops_with_kernel("AutocastCPU"))
    for name in sorted((cpu_casts | set(rules)) - (cpu_casts & cuda_policy.NARROWED_ON_CPU_TOO)):
        op = _op(name)
        stock = torch.library.get_kernel(op, "AutocastCPU") if name in cpu_casts else None
        replacements.append((name, "AutocastCPU", autocast_kernels.kernel(op, rules.get(name), stock)))
    for name, key, make in device_kernels.replacements():
        replacements.append((name, key, make(_op(name), torch.library.get_kernel(_op(name), key))))
    return replacements


def _op(name: str) -> private.Op:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


_kernels = SharedPatch(_kernels_replaced)
_spellings = SharedPatch(cuda_spellings.patched)
