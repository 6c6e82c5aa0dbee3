"""Loads trained weights into a model. Nothing in the file is run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fp16doctor.errors import InputError, is_out_of_memory

# Where training scripts put the weights, and what wrappers put before each name.
_HOLDERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")


def with_weights(build: Callable[[], nn.Module], path: Path) -> Callable[[], nn.Module]:
    """A function that builds the model and loads the checkpoint, which must fit it exactly."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint {path}.")

    def build_trained() -> nn.Module:
        model = build()
        _load_into(model, _read(path), path)
        return model

    return build_trained


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return dict(safetensors.torch.load_file(path))
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"it is damaged, or holds pickled objects, which are never loaded ({type(error).__name__})"
        raise InputError(f"Cannot read {path} as weights: {cause}. Save model.state_dict().") from None
    if not isinstance(saved, Mapping):
        raise InputError(f"{path} holds a {type(saved).__name__}, not a state dict.")
    return dict(next((saved[key] for key in _HOLDERS if isinstance(saved.get(key), Mapping)), saved))


def _load_into(model: nn.Module, weights: dict[str, Any], path: Path) -> None:
    wanted = model.state_dict(keep_vars=True)
    while weights and not wanted.keys() & weights.keys():
        prefix = next((start for start in _PREFIXES if all(str(key).startswith(start) for key in weights)), None)
        if prefix is None:
            break
        weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    # Safetensors files keep a tied weight under one of its names.
    loaded = {id(wanted[key]) for key in weights if key in wanted}
    missing = [key for key, value in wanted.items() if id(value) not in loaded]
    extra = [key for key in weights if key not in wanted]
    for keys, problem in ((missing, "lacks"), (extra, "has no place in the model for")):
        if keys:
            raise InputError(f"The checkpoint {path} {problem} {len(keys)} tensors, such as {keys[0]!r}.")
    try:
        model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise InputError(f"The checkpoint {path} does not fit: {str(error).splitlines()[1].strip()}") from None
