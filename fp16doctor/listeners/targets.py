"""Tells a script from a model file."""

import dataclasses

from torch import nn

from fp16doctor.analysis.exceptions import one_line
from fp16doctor.errors import InputError, UserCodeError
from fp16doctor.launch.script import Ending, Script
from fp16doctor.records.request import Request
from fp16doctor.workload import model_file, sources
from fp16doctor.workload.workload import Workload

_BOTH_FORMS = (
    "Name a training script, or a model file with build_model(), batches() and loss(model, batch), "
    "which `fp16doctor init` starts."
)


def is_script(source: sources.Source, request: Request) -> bool:
    """Whether to run the target as a script. Raises InputError if not, and script-only options were given."""
    if request.is_module or request.is_script or source.may_be_a_script():
        return True
    if request.arguments or request.skip or request.until_fault:
        raise InputError(
            f"{source.target} is no script, so it takes no arguments, --skip or --until-fault. If it is, pass --script."
        )
    return False


def without_a_model(script: Script, ending: Ending, source: sources.Source, is_certain: bool) -> Workload:
    """Load as a model file a target that ran as a script and called no model.

    Raises if it crashed, does not look like a model file, or `is_certain` because the user said that it is a script.
    """
    if ending.crash is not None:
        raise UserCodeError(f"{script} raised {one_line(ending.crash)}") from ending.crash
    if is_certain or not _looks_like_a_model_file(ending.names or {}):
        raise InputError(f"{script} ended without calling a model. {_BOTH_FORMS}")
    return _as_model_file(source)


def refuse_loading_options(script: Script, source: sources.Source) -> None:
    """Raise InputError if a script was given options for loading a model or its data."""
    if dataclasses.replace(source, target="") != sources.Source(""):
        raise InputError(f"{script} is a script, which loads its own weights and data. Its own options go after --.")


def _looks_like_a_model_file(names: dict[str, object]) -> bool:
    classes = (value for value in names.values() if isinstance(value, type) and value.__module__ == "__main__")
    return any(callable(names.get(name)) for name in model_file.REQUIRED) or any(
        issubclass(cls, nn.Module) for cls in classes
    )


def _as_model_file(source: sources.Source) -> Workload:
    """Load a file that may define its functions dynamically. On failure, say that it is no usable script either."""
    try:
        return sources.load(source)
    except UserCodeError:
        raise
    except InputError as error:
        raise InputError(f"{error} Run as a script, it ends without calling a model. {_BOTH_FORMS}") from None
