"""Checks of the device and the model's shapes that explain a timing."""

import platform
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp16doctor.records.timing import Facts, Misalignment
from fp16doctor.runtime.hardware import has_bf16, slow_fp16_reason

# Rounding the result to FP16 errs by under 0.1%. Cards with this fault give NaN or nonsense.
_WRONG = 0.02
_ALIGNMENT = 8
_MOST_LISTED = 5
# Large enough to keep a device of each type busy.
_MATRIX_SIZES = {"cuda": 4096, "cpu": 384}


def synchronise(device: torch.device) -> None:
    """Wait until a GPU has done the work that is queued on it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def examine(device: torch.device, model: nn.Module) -> Facts:
    """Measure the device's 16-bit products, and look for what could keep FP16 from paying."""
    fp32 = _matmul_seconds(device, torch.float32)
    return Facts(
        device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})",
        matmul_ratio=_matmul_seconds(device, torch.float16) / fp32,
        bf16_matmul_ratio=_matmul_seconds(device, torch.bfloat16) / fp32 if has_bf16(device) else None,
        no_fast_fp16=slow_fp16_reason(device),
        wrong_answers=wrong_answers(device),
        build_problems=build_problems() if device.type == "cuda" else (),
        misaligned=misaligned(model),
    )


def has_tf32(device: torch.device) -> bool:
    """Whether the device is a card from Ampere on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def wrong_answers(device: torch.device) -> tuple[str, ...]:
    """A phrase for each FP16 op whose result on this device is far from FP64's."""
    generator = torch.Generator().manual_seed(0)
    cases: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], tuple[int, ...], tuple[int, ...]]] = {
        "matrix product": (torch.matmul, (128, 256), (256, 128)),
        "convolution": (F.conv2d, (2, 32, 24, 24), (32, 32, 3, 3)),
    }
    problems = []
    for name, (op, *shapes) in cases.items():
        first, second = (torch.randn(shape, generator=generator, device="cpu").half() for shape in shapes)
        wanted, got = op(first.double(), second.double()), op(first.to(device), second.to(device)).cpu().double()
        if not float((got - wanted).norm() / wanted.norm()) < _WRONG:
            problems.append(f"its FP16 {name} gives wrong answers")
    return tuple(problems)


def misaligned(model: nn.Module) -> tuple[Misalignment, ...]:
    """The sizes that are no multiple of 8 and so suit no tensor core, in the layers with the most weights."""
    found = []
    for name, module in model.named_modules():
        for dimension in ("in_features", "out_features", "in_channels", "out_channels"):
            size, weight = getattr(module, dimension, None), getattr(module, "weight", None)
            # Sizes under 8, such as an image's channels, are padded by the kernel at no great cost.
            if isinstance(size, int) and isinstance(weight, Tensor) and size > _ALIGNMENT and size % _ALIGNMENT:
                found.append((weight.numel(), Misalignment(name, dimension, size, size + -size % _ALIGNMENT)))
    return tuple(misaligned for _, misaligned in sorted(found, key=lambda pair: -pair[0])[:_MOST_LISTED])


def build_problems() -> tuple[str, ...]:
    """A sentence for each thing that this torch build lacks for fast FP16."""
    if torch.backends.cudnn.enabled and torch.backends.cudnn.is_available():
        return ()
    return ("cuDNN is missing or switched off, so convolutions and RNNs cannot use tensor cores.",)


def _matmul_seconds(device: torch.device, dtype: torch.dtype) -> float:
    """Time a layer's three products, forward and backward, since a CPU's FP16 speed depends on the operands' layout."""
    size = _MATRIX_SIZES[device.type]
    matrix, times = torch.ones(size, size, dtype=dtype, device=device) / size, []
    for _ in range(4):
        synchronise(device)
        started = time.perf_counter()
        for first, second in ((matrix, matrix.T), (matrix, matrix), (matrix.T, matrix)):
            torch.mm(first, second)
        synchronise(device)
        times.append(time.perf_counter() - started)
    return min(times)
