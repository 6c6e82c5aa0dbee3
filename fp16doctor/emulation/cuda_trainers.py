"""Makes a trainer's FP16 switch work where being told of a GPU is not enough.

A script may ask its trainer for the CPU, where Accelerate ignores the switch and Lightning turns to bfloat16, or for
more cards than the pretended one. And a trainer may look at where the weights really are.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp16doctor.emulation.cuda_devices import on_cpu
from fp16doctor.loop.patching import once_imported, replaced, wrapped

Original = Callable[..., Any]

# The module that defines each of Lightning's entry points, under both of its package names.
_LIGHTNING = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Patch each trainer library that is imported now or inside the block."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(once_imported("accelerate.accelerator", _accelerate))
        undo.enter_context(once_imported("transformers.modeling_utils", _transformers))
        undo.enter_context(once_imported("ultralytics.engine.trainer", _ultralytics))
        for name in _LIGHTNING:
            undo.enter_context(once_imported(name, _lightning))
        yield


def _accelerate(module: Any) -> contextlib.AbstractContextManager[None]:
    def init(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        original(accelerator, *args, **kwargs)
        if accelerator.mixed_precision == "fp16" and accelerator.device.type == "cpu":
            settings = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", **settings)

    return wrapped(module.Accelerator, "__init__", init)


def _transformers(module: Any) -> contextlib.AbstractContextManager[None]:
    original = module.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(places := kwargs.get("device_map"), dict):
            kwargs["device_map"] = {name: on_cpu(place) for name, place in places.items()}
        elif places is not None:
            # "auto" and its like would fill the pretended card.
            kwargs["device_map"] = places if str(places) == "meta" else "cpu"
        return original(cls, *args, **kwargs)

    return replaced(module.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))


def _ultralytics(module: Any) -> contextlib.AbstractContextManager[None]:
    """Skip Ultralytics' check of the card's FP16 arithmetic, which fails for weights on a CPU and leaves AMP off."""
    return (
        replaced(module, "check_amp", lambda model: True) if hasattr(module, "check_amp") else contextlib.nullcontext()
    )


def _lightning(module: Any) -> contextlib.AbstractContextManager[None]:
    package = module.__name__.removesuffix(".trainer.trainer").removesuffix(".fabric")

    def init(original: Original, trainer: Any, **kwargs: Any) -> None:
        if kwargs.get("accelerator") in ("gpu", "cuda"):
            kwargs |= {"accelerator": "cpu", "devices": 1}
        if str(kwargs.get("precision")) in ("16", "16-mixed"):
            given = kwargs.get("plugins") or []
            plugin = sys.modules[f"{package}.plugins"].MixedPrecision("16-mixed", "cpu")
            kwargs |= {"precision": None, "plugins": [*(given if isinstance(given, list) else [given]), plugin]}
        original(trainer, **kwargs)

    return wrapped(getattr(module, _LIGHTNING[module.__name__]), "__init__", init)
