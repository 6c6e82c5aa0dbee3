"""Picks the loader for what the user named."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from fp16doctor.errors import InputError
from fp16doctor.workload import checkpoints, hub, model_class, model_file
from fp16doctor.workload.workload import Workload


@dataclass(frozen=True)
class Source:
    """What the user named on the command line: a file, a class, a folder or a hub model, and its options."""

    target: str
    data: str | None = None
    input_shape: str | None = None
    input_dtype: str | None = None
    checkpoint: str | None = None


def load(source: Source) -> Workload:
    if source.target.startswith("hf:") or Path(source.target).is_dir():
        if source.input_shape or source.input_dtype:
            raise InputError("--input-shape and --input-dtype are for a bare nn.Module class.")
        workload = hub.load(source.target, source.data)
    elif source.data:
        raise InputError("--data is for hf:NAME or a Transformers folder. A model file has its own batches().")
    else:
        workload = _from_python(source)
    if source.checkpoint is None:
        return workload
    caveats = tuple(caveat for caveat in workload.caveats if caveat != model_class.UNTRAINED)
    build_model = checkpoints.with_weights(workload.build_model, Path(source.checkpoint))
    return dataclasses.replace(workload, build_model=build_model, caveats=caveats)


def _from_python(source: Source) -> Workload:
    path, colon, class_name = source.target.rpartition(":")
    if not (colon and class_name.isidentifier()):
        path, class_name = source.target, ""
    module = model_file.execute(Path(path))
    described = any(hasattr(module, name) for name in ("build_model", "batches"))
    if class_name or source.input_shape or (not described and model_class.defined_in(module)):
        return model_class.load(module, source.target, class_name, source.input_shape, source.input_dtype)
    return model_file.describe(module, source.target)
