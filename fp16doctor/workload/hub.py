"""A Transformers model, from the hub or a folder, with batches for its task."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp16doctor.errors import InputError
from fp16doctor.formats import HALF
from fp16doctor.workload import hub_batches
from fp16doctor.workload.hub_options import HubOptions
from fp16doctor.workload.workload import Workload

# The Auto class of each task, and its table of architectures. A model that fits several takes the first.
_TASKS = {
    "speech-to-text": ("AutoModelForSpeechSeq2Seq", "SPEECH_SEQ_2_SEQ"),
    "ctc": ("AutoModelForCTC", "CTC"),
    "audio-classification": ("AutoModelForAudioClassification", "AUDIO_CLASSIFICATION"),
    "image-classification": ("AutoModelForImageClassification", "IMAGE_CLASSIFICATION"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM"),
    "masked": ("AutoModelForMaskedLM", "MASKED_LM"),
    "causal": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "classification": ("AutoModelForSequenceClassification", "SEQUENCE_CLASSIFICATION"),
    "token-classification": ("AutoModelForTokenClassification", "TOKEN_CLASSIFICATION"),
}


def load(target: str, options: HubOptions, is_inference: bool) -> Workload:
    """The workload for `hf:NAME` or a folder. The config and the data are checked now, and the weights load later."""
    name = target.removeprefix("hf:")
    needed = {"transformers": "transformers"} | ({"peft": "lora"} if options.lora else {})
    for package, extra in (needed | ({"bitsandbytes": "lora"} if options.load_in_4bit else {})).items():
        if importlib.util.find_spec(package) is None:
            raise InputError(f"{target} needs {package}, which comes with the `{extra}` extra: pip install {package}")
    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        raise InputError(f"{name} is a folder with no config.json. Name a Python file, or a Transformers folder.")
    if options.load_in_4bit and not (options.lora or is_inference):
        raise InputError("4-bit weights cannot be trained. Add --lora, or --mode inference.")
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        task, has_head = _task_of(config, target, is_inference)
        batches, caveats = hub_batches.for_task(task, name, config, options)
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"Cannot load {target}: {str(error).strip().splitlines()[0]}") from None
    if not has_head:
        caveats += (f"The checkpoint has no head for a loss, so an untrained {task} head was added.",)
    files = (Path(options.data),) if options.data else ()
    return Workload(
        target, lambda: _model(name, task, options), batches, _loss, caveats=caveats, files=files, infer=_infer
    )


def _model(name: str, task: str, options: HubOptions) -> nn.Module:
    import transformers

    dtype = "auto" if options.dtype_name == "auto" else getattr(torch, options.dtype_name)
    loading: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False}
    if options.load_in_4bit:
        # As QLoRA recipes have it, in the format that is being judged.
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=HALF.dtype
        )
    model: Any = getattr(transformers, "AutoModel" if task == "embedding" else _TASKS[task][0]).from_pretrained(
        name, **loading
    )
    # As every fine-tuning recipe for these models does.
    if task == "ctc" and hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
    if options.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    built: nn.Module = model
    return built


def _loss(model: nn.Module, batch: dict[str, Any]) -> Any:
    return model(**batch).loss


def _infer(model: Any, batch: dict[str, Any]) -> Any:
    """The logits or hidden states to compare, without the padding. An encoder-decoder needs its labels as input."""
    if not model.config.is_encoder_decoder:
        batch.pop("labels", None)
    output, mask = model(**batch), batch.get("attention_mask")
    values = output.logits if "logits" in output else output.last_hidden_state
    is_by_token = mask is not None and values.dim() == 3 and values.shape[:2] == mask.shape and "labels" not in batch
    return values[mask.bool()] if is_by_token and mask is not None else values


def _task_of(config: Any, target: str, is_inference: bool) -> tuple[str, bool]:
    """The model's task, and whether the checkpoint has a trained head for it."""
    from transformers.models.auto import modeling_auto

    offered = {}
    for task, (_, table) in _TASKS.items():
        classes = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").get(config.model_type)
        if classes:
            offered[task] = {classes} if isinstance(classes, str) else set(classes)
    for task, classes in offered.items():
        if classes & set(config.architectures or ()):
            return task, True
    if is_inference and not offered.keys() & {
        "seq2seq",
        "ctc",
        "image-classification",
        "audio-classification",
        "speech-to-text",
    }:
        return "embedding", True
    if not offered:
        raise InputError(f"No loss is known for {target} ({config.model_type}). `fp16doctor init` starts a model file.")
    return next(iter(offered)), False
