"""Whether a device has fast FP16, as far as can be told without timing it."""

import torch


def slow_fp16_reason(device: torch.device) -> str | None:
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
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
