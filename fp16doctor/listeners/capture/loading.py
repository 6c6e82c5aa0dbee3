"""Tells a script from a model file, and makes a Workload of the steps that were captured from it."""

import dataclasses

from torch import nn

from fp16doctor.analysis.exceptions import one_line
from fp16doctor.errors import CaptureError, InputError, UserCodeError
from fp16doctor.launch.script import Ending, Script
from fp16doctor.listeners.capture.capture import Capture
from fp16doctor.records.profile import Signal, Site
from fp16doctor.records.request import Request
from fp16doctor.torch_support.frames import raising_line
from fp16doctor.workload import model_file, sources
from fp16doctor.workload.workload import Workload

_BOTH_FORMS = (
    "Name a training script, or a model file with build_model(), batches() and loss(model, batch), "
    "which `fp16doctor init` starts."
)


def is_script(source: sources.Source, request: Request) -> bool:
    """Raises InputError if the target is none, and has been given a script's options."""
    if request.is_module or request.is_script or source.may_be_a_script():
        return True
    if request.arguments or request.skip:
        raise InputError(f"{source.target} is no script, so it takes no arguments or --skip. If it is, pass --script.")
    return False


def captured(capture: Capture, script: Script, ending: Ending, source: sources.Source, is_certain: bool) -> Workload:
    """Raises CaptureError if the steps cannot be used. Unless it `is_certain`, the script may prove a model file."""
    if not capture.saw_a_model():
        if ending.crash is not None:
            raise UserCodeError(f"{script} raised {one_line(ending.crash)}") from ending.crash
        if is_certain or not _looks_like_a_model_file(ending.names or {}):
            raise InputError(f"{script} ended without calling a model. {_BOTH_FORMS}")
        return _as_model_file(source)
    # A check of a dtype fails in FP32, and so may one of torch's ops. Only a run as written tells whose fault that is.
    if isinstance(ending.crash, (AssertionError, RuntimeError)):
        reason = f"it is recorded in FP32, and the script then raised {one_line(ending.crash)}"
        raise CaptureError(f"The step could not be captured: {reason}") from ending.crash
    if ending.crash is not None and not capture:
        raise CaptureError(
            f"The step could not be captured: the script raised {one_line(ending.crash)}"
        ) from ending.crash
    if dataclasses.replace(source, target="") != sources.Source(""):
        raise InputError(f"{script} is a script, which loads its own weights and data. Its own options go after --.")
    workload = capture.workload(str(script))
    path = script.path()
    files = tuple(sorted({path, *model_file.local_files(path.parent)}))
    workload = dataclasses.replace(workload, files=files, script=script.command())
    if (crash := ending.crash) is None:
        return workload
    signal = Signal("crash", Site(None, None, *raising_line(crash)), {"exception": one_line(crash)}, step=len(capture))
    caveats = (*workload.caveats, f"The script then raised {one_line(crash)}")
    return dataclasses.replace(workload, caveats=caveats, signals=(signal,))


def _looks_like_a_model_file(names: dict[str, object]) -> bool:
    classes = (value for value in names.values() if isinstance(value, type) and value.__module__ == "__main__")
    return any(callable(names.get(name)) for name in model_file.REQUIRED) or any(
        issubclass(cls, nn.Module) for cls in classes
    )


def _as_model_file(source: sources.Source) -> Workload:
    """It may get its functions in a way that only running it shows. If not, its own error says what is missing."""
    try:
        return sources.load(source)
    except UserCodeError:
        raise
    except InputError as error:
        raise InputError(f"{error} Run as a script, it ends without calling a model. {_BOTH_FORMS}") from None
