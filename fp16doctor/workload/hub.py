"""A Transformers model, from the hub or a folder, with batches for its task."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp16doctor.errors import InputError
from fp16doctor.workload import hub_batches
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


def load(target: str, data: str | None) -> Workload:
    name = target.removeprefix("hf:")
    if importlib.util.find_spec("transformers") is None:
        raise InputError(f"{target} needs Transformers: pip install 'fp16doctor[transformers]'")
    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        raise InputError(f"{name} is a folder with no config.json. Name a Python file, or a Transformers folder.")
    import transformers

    texts = hub_batches.read_texts(Path(data)) if data else None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        task, has_head = _task_of(config, target)
        batches, caveats = hub_batches.for_task(task, name, config, texts)
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"Cannot load {target}: {str(error).strip().splitlines()[0]}") from None
    if not has_head:
        caveats += (f"The checkpoint has no head for a loss, so an untrained {task} head was added.",)

    def build_model() -> nn.Module:
        auto = getattr(transformers, _TASKS[task][0])
        model: nn.Module = auto.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        # As every fine-tuning recipe for these models does.
        if task == "ctc" and hasattr(model, "freeze_feature_encoder"):
            model.freeze_feature_encoder()  # type: ignore[operator]
        return model

    return Workload(target, build_model, batches, _loss, caveats=caveats, files=(Path(data),) if data else ())


def _loss(model: nn.Module, batch: dict[str, Any]) -> Any:
    return model(**batch).loss


def _task_of(config: Any, target: str) -> tuple[str, bool]:
    from transformers.models.auto import modeling_auto

    offered = {}
    for task, (_, table) in _TASKS.items():
        classes = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").get(config.model_type)
        if classes:
            offered[task] = {classes} if isinstance(classes, str) else set(classes)
    for task, classes in offered.items():
        if classes & set(config.architectures or ()):
            return task, True
    if not offered:
        raise InputError(f"No loss is known for {target} ({config.model_type}). `fp16doctor init` starts a model file.")
    return next(iter(offered)), False
