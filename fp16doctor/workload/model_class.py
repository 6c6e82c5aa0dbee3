"""A bare nn.Module class, with made-up data and a made-up loss."""

import inspect
import math
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.errors import InputError, suggestion
from fp16doctor.torch_support.trees import tensors_in
from fp16doctor.workload.model_file import local_files
from fp16doctor.workload.workload import Workload

UNTRAINED = "The weights are untrained, which hides most faults. Pass --checkpoint."
_MADE_UP = (
    "The data is made up: random values of the given shape.",
    "The loss is made up: distance to random targets.",
)
# 40 GB in FP32, for the input alone.
_MOST_VALUES = 10**10


def defined_in(module: ModuleType) -> dict[str, type[nn.Module]]:
    """The nn.Module classes that the file defines itself, by name."""
    classes = {name: value for name, value in vars(module).items() if isinstance(value, type)}
    return {
        name: cls for name, cls in classes.items() if issubclass(cls, nn.Module) and cls.__module__ == module.__name__
    }


def load(module: ModuleType, source: str, class_name: str, shape_text: str | None, dtype_name: str | None) -> Workload:
    """The workload for a class, or for a file's `build_model`, on random inputs of the given shape and dtype."""
    build = _choose(module, source, class_name)
    if not shape_text:
        raise InputError(f"{source} gives a model but no batches(). Pass --input-shape, such as 8,3,224,224.")
    shape, dtype = _parse_shape(shape_text), _parse_dtype(dtype_name or "float32")
    # Whole numbers are taken for indices, and must fit every embedding.
    vocabulary = [100]

    def build_model() -> nn.Module:
        model: nn.Module = build()
        sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
        vocabulary[:] = sizes or vocabulary
        return model

    def batches(batch_size: int = shape[0]) -> Iterator[Tensor]:
        size = (batch_size, *shape[1:])
        while True:
            top = 2 if dtype == torch.bool else min(vocabulary)
            yield torch.randn(size, dtype=dtype) if dtype.is_floating_point else torch.randint(top, size).to(dtype)

    files = local_files(Path(str(module.__file__)).parent)
    return Workload(source, build_model, batches, _loss, caveats=(*_MADE_UP, UNTRAINED), files=files, infer=_outputs)


def _choose(module: ModuleType, source: str, name: str) -> Any:
    classes = defined_in(module)
    if not name and callable(getattr(module, "build_model", None)):
        return module.build_model
    if not name and len(classes) != 1:
        found = f"it has {', '.join(classes)}" if classes else "it has none"
        raise InputError(f"Name the model's class, as in {source}:ClassName; {found}.")
    build = getattr(module, name, None) if name else next(iter(classes.values()))
    if not callable(build):
        raise InputError(f"{source}: there is no class {name}.{suggestion(name, classes)}")
    try:
        inspect.signature(build).bind()
    except TypeError as error:
        raise InputError(f"{source}: {build.__name__}() is {error}. Write a build_model() that passes it.") from None
    return build


def _parse_shape(text: str) -> tuple[int, ...]:
    parts = re.split(r"\s*[,x×]\s*|\s+", text.strip("()[], "))
    if not all(part.isdecimal() and float(part) > 0 for part in parts):
        raise InputError(f"--input-shape is {text!r}, but must be positive whole numbers, such as 8,3,224,224.")
    if math.prod(map(float, parts)) > _MOST_VALUES:
        raise InputError(f"--input-shape is {text!r}, which is past the limit of {_MOST_VALUES:,} values a batch.")
    return tuple(map(int, parts))


def _parse_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name.lower().removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype) or (dtype.is_floating_point and dtype.itemsize < 4):
        raise InputError(f"--input-dtype is {name!r}, but must be one such as float32 or int64. Autocast narrows it.")
    return dtype


def _outputs(model: nn.Module, batch: Tensor) -> Any:
    return model(batch)


def _loss(model: nn.Module, batch: Tensor) -> Tensor:
    outputs = [output for output in tensors_in(model(batch)) if output.requires_grad]
    if not outputs:
        raise InputError("The model returned no tensor with a gradient.")
    errors = [(tensor.float() - torch.randn(tensor.shape, device=tensor.device)).square().mean() for tensor in outputs]
    return torch.stack(errors).sum()
