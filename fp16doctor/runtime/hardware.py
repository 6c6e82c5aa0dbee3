"""Which device a model computes on, whether torch can use it, and whether it has fast FP16."""

from collections.abc import Iterable

import torch

# Asking whether one is present would start its driver, and break a later fork.
_IS_BUILT_FOR_AN_ACCELERATOR = torch.accelerator.current_accelerator() is not None


def main_device(weights: Iterable[torch.Tensor]) -> torch.device:
    """The first accelerator that holds any of these weights, or else the CPU.

    A model may keep its first layers on the CPU. Those that a `device_map` offloads wait on the meta device, and are
    brought to the GPU for each call.
    """
    is_offloaded = False
    for weight in weights if _IS_BUILT_FOR_AN_ACCELERATOR else ():
        if not weight.is_cpu and not weight.is_meta:
            return weight.device
        is_offloaded |= weight.is_meta
    return torch.device("cuda" if is_offloaded and torch.cuda.is_available() else "cpu")


def missing_kernels(card: torch.device) -> str | None:
    """Say so if this build of torch cannot run on the card, where every kernel would raise."""
    capability = torch.cuda.get_device_capability(card)
    targets = [name.partition("_") for name in torch.cuda.get_arch_list() if name.startswith(("sm_", "compute_"))]
    for kind, _, digits in targets:
        built = divmod(int(digits.rstrip("af")), 10)
        # A binary runs on later minor versions of its own generation only. PTX compiles for any later card.
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return None
    name = f"sm_{capability[0]}{capability[1]}"
    return f"This torch build has no kernels for the card ({name}). Install one that has." if targets else None


def slow_fp16_reason(device: torch.device) -> str | None:
    """Why FP16 gains no speed on this device, or None if it may."""
    if device.type == "cuda":
        name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        # Tensor cores came with compute capability 7.0; the GTX 16 series has the number without the cores.
        if torch.version.hip is None and (capability < (7, 0) or "GTX 16" in name):
            return f"The {name} has no tensor cores"
    # Torch tells this from 2.11 on.
    if device.type == "cpu" and hasattr(torch.cpu, "get_capabilities"):
        features = torch.cpu.get_capabilities()
        if not any(features.get(feature) for feature in ("avx512_fp16", "amx_fp16", "fp16_arith")):
            return "This CPU has no FP16 arithmetic"
    return None


def has_bf16(device: torch.device) -> bool:
    """Whether the device computes in bfloat16 without emulating it."""
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
