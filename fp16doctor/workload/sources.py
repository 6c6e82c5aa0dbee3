"""Picks the loader for what the user named."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from fp16doctor.errors import InputError
from fp16doctor.launch.script import read_code
from fp16doctor.workload import checkpoints, hub, model_class, model_file
from fp16doctor.workload.hub_options import HubOptions
from fp16doctor.workload.workload import Workload


@dataclass(frozen=True)
class Source(HubOptions):
    """What the user named on the command line: a file, a class, a folder or a hub model, and its options."""

    target: str
    input_shape: str | None = None
    input_dtype: str | None = None
    checkpoint: str | None = None

    def is_hub_model(self) -> bool:
        return self.target.startswith("hf:") or Path(self.target).is_dir()

    def may_be_a_script(self) -> bool:
        if self.is_hub_model() or self.input_shape or _path_and_class(self.target)[1]:
            return False
        return not model_file.gives_the_functions(read_code(Path(self.target)))


def load(source: Source, is_inference: bool = False) -> Workload:
    # The file may change the folder.
    checkpoint = source.checkpoint and Path(source.checkpoint).absolute()
    if source.is_hub_model():
        if source.input_shape or source.input_dtype:
            raise InputError("--input-shape and --input-dtype are for a bare nn.Module class.")
        workload = hub.load(source.target, source, is_inference)
    elif given := [field.name for field in dataclasses.fields(HubOptions) if getattr(source, field.name)]:
        option = "--" + given[0].replace("_", "-")
        raise InputError(
            f"{option} is for hf:NAME or a Transformers folder. A model file loads its own model and data."
        )
    else:
        workload = _from_python(source)
    if not checkpoint:
        return workload
    caveats = tuple(caveat for caveat in workload.caveats if caveat != model_class.UNTRAINED)
    build_model = checkpoints.with_weights(workload.build_model, checkpoint)
    return dataclasses.replace(workload, build_model=build_model, caveats=caveats)


def _from_python(source: Source) -> Workload:
    path, class_name = _path_and_class(source.target)
    module = model_file.execute(Path(path))
    described = any(hasattr(module, name) for name in ("build_model", "batches"))
    if class_name or source.input_shape or (not described and model_class.defined_in(module)):
        return model_class.load(module, source.target, class_name, source.input_shape, source.input_dtype)
    return model_file.describe(module, source.target)


def _path_and_class(target: str) -> tuple[str, str]:
    path, colon, class_name = target.rpartition(":")
    return (path, class_name) if colon and class_name.isidentifier() else (target, "")
