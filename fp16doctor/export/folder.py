"""Writes a halved model as its own library stores one, and loads it back as a user would."""

import contextlib
import json
import math
import re
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fp16doctor.analysis.exceptions import one_line
from fp16doctor.errors import InputError, user_code
from fp16doctor.export.weights import floating
from fp16doctor.torch_support.tensors import storage_key

# Small enough for any file system and uploader, and for a reader that holds one shard at a time.
SHARD_SIZE = "5GB"
_BASES = {"transformers": ("modeling_utils", "PreTrainedModel"), "diffusers": ("models.modeling_utils", "ModelMixin")}
# With no vocabulary file, Transformers makes a tokenizer of special tokens alone, and raises nothing.
_FEWEST_WORDS = 8


def library_of(model: nn.Module) -> str | None:
    """The library whose `from_pretrained` reads this model. Neither is imported for this."""
    for library, (module, base) in _BASES.items():
        if isinstance(model, getattr(sys.modules.get(f"{library}.{module}"), base, ())):
            return library
    return None


def hub_name(model: Any) -> str | None:
    """The Hub name from which the model was loaded, or None if it came from a path or has no such name."""
    name = _loaded_from(model)
    return name if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not Path(name).exists() else None


def write(model: Any, folder: Path) -> None:
    """Save the model with its library's `save_pretrained`, or else as a state dict in `model.safetensors`."""
    folder.mkdir(exist_ok=True)
    if (library := library_of(model)) is None:
        safetensors.torch.save_file(_separate(model.state_dict()), folder / "model.safetensors", {"format": "pt"})
        return
    model.save_pretrained(folder, max_shard_size=SHARD_SIZE)
    if library == "diffusers":
        # Diffusers has no field for the dtype, and warns of unknown fields unless they start with an underscore.
        config = json.loads((folder / "config.json").read_text(encoding="utf-8")) | {"_dtype": "float16"}
        (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def write_processor(model: Any, folder: Path) -> bool:
    """Save the tokenizer or processor from a Transformers model's source. Returns whether there was one."""
    import transformers

    for kind in (transformers.AutoProcessor, transformers.AutoTokenizer) if _loaded_from(model) else ():
        with contextlib.suppress(OSError, ValueError, ImportError, TypeError, KeyError):
            processor = kind.from_pretrained(_loaded_from(model), trust_remote_code=False)
            words = getattr(processor, "tokenizer", processor)
            if not hasattr(words, "get_vocab") or len(words) - len(words.all_special_ids) >= _FEWEST_WORDS:
                processor.save_pretrained(folder)
                return True
    return False


def reloaded(model: Any, folder: Path) -> nn.Module:
    """Load the model back from the folder, all in FP16. The weights of `model` are discarded, to save memory."""
    if (library := library_of(model)) is None:
        # Any weight that the file failed to bring back would show as NaN.
        for weight in (one for one in model.parameters() if one.is_floating_point()):
            weight.data = torch.full_like(weight.data, math.nan)
        with user_code("load_state_dict()"):
            model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        loaded: nn.Module = model
        return loaded
    device, spread = model.device, getattr(model, "hf_device_map", None)
    for tensor in floating(model):
        tensor.data = tensor.data.new_empty(0)
    loaded = _from_pretrained(model, folder, library, {"device_map": spread} if spread else {}).half()
    return loaded if spread else loaded.to(device)


def _from_pretrained(model: Any, folder: Path, library: str, options: dict[str, Any]) -> nn.Module:
    if library == "transformers":
        options |= {"dtype": torch.float16, "attn_implementation": model.config._attn_implementation}
    else:
        options |= {"torch_dtype": torch.float16}
    problem = f"{type(model).__name__}.from_pretrained cannot read this model back"
    advice = "If it was altered after loading, wrap it in an nn.Module, which is exported as a state dict."
    try:
        loaded, found = type(model).from_pretrained(str(folder), output_loading_info=True, **options)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{problem}: {one_line(error).rstrip('.')}. {advice}") from None
    if lost := sorted([*found["missing_keys"], *found["unexpected_keys"]]):
        raise InputError(f"{problem}: its config does not account for {lost[0]}. {advice}")
    result: nn.Module = loaded.eval()
    return result


def _loaded_from(model: Any) -> str:
    return str(getattr(model.config, "_name_or_path", None) or "") if library_of(model) else ""


def _separate(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The state dict with a copy of a tied weight for each of its keys, since safetensors refuses shared memory."""
    taken, tensors = set[Any](), {}
    for name, tensor in state.items():
        tensors[name] = (tensor.clone() if storage_key(tensor) in taken else tensor).contiguous()
        taken.add(storage_key(tensor))
    return tensors
