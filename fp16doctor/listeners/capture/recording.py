"""Records a script in FP32, with its weights held still, for `tune` and for scans in another mode or dtype."""

import dataclasses
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from fp16doctor.analysis.exceptions import one_line
from fp16doctor.emulation.audience import whole_script
from fp16doctor.errors import CaptureError, InputError
from fp16doctor.launch.script import Script
from fp16doctor.listeners.amp.data_parallel import TrainersAutocast
from fp16doctor.listeners.capture.capture import Capture, not_captured
from fp16doctor.listeners.capture.inference import InferenceTapes
from fp16doctor.listeners.capture.stored_fault import StoredFault
from fp16doctor.listeners.capture.workloads import first_failure, has_fp16_weights, models_of, of_script, workload_of
from fp16doctor.listeners.ranks.alone import SHARDED
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.records.request import Request
from fp16doctor.runtime import parallel
from fp16doctor.runtime.names import names_for
from fp16doctor.workload.workload import Workload

_FROM_THE_FAULT = "The search began from the weights and the batch at which the last scan met its fault."
_WITHOUT_BATCH = (
    "The search began from the weights at which the last scan met its fault. That batch could not be stored."
)


class ScriptRecording:
    """Records `steps` backward passes, or if the script never trains, the calls of its models."""

    def __init__(self, loop: Loop, script: Script, request: Request, steps: int) -> None:
        self._loop, self._script, self._request = loop, script, request
        self._refusal: str | None = None
        self._fault = StoredFault(loop, Path(request.fault_file), self._refuse) if request.fault_file else None
        TrainersAutocast(loop)
        loop.on(events.ModuleCall, self._on_call)
        is_inference = request.mode == "inference"
        self._inference = InferenceTapes(loop, request)
        self.capture = Capture(steps, 0 if is_inference else request.skip, request.device, whole_script)
        self.capture.listen(loop)
        self._inference.recorder = self.capture.recorder
        self.capture.recorder.calls = []

    @property
    def has_begun(self) -> bool:
        """Whether the script has called a model."""
        return self.capture.saw_a_model() or self._refusal is not None

    def workload(self, crash: BaseException | None) -> tuple[Workload, str]:
        """The recorded steps as a Workload, and the mode to run it in. Raises CaptureError if they cannot be used."""
        if self._refusal is not None:
            raise InputError(self._refusal)
        self._inference.expect_training_if(crash is not None)
        tapes = self._inference.finish() if self._inference.is_on else []
        # Recording in FP32 may itself cause these exceptions: the script may assert a dtype, or an op may check one.
        if crash is not None and (isinstance(crash, (AssertionError, RuntimeError)) or not (tapes or self.capture)):
            reason = f"it is recorded in FP32, and the script then raised {one_line(crash)}"
            raise CaptureError(f"The step could not be captured: {reason}") from crash
        workload, mode = self._of_inference() if tapes else (self._of_training(), self._request.mode)
        caveats = (*workload.caveats, *([] if crash is None else [f"The script then raised {one_line(crash)}"]))
        return dataclasses.replace(of_script(workload, self._script), caveats=caveats), mode

    def _of_training(self) -> Workload:
        tape = None if self._fault is None else self._fault.tape()
        if tape is not None:
            self.capture.put_first(tape)
        workload = self.capture.workload("")
        if parallel.is_distributed() and parallel.is_sharded(workload.build_model()):
            raise CaptureError(f"{not_captured(SHARDED)} Tune it on one rank, and then run on all.")
        caveats = [] if self._fault is None else [_WITHOUT_BATCH if tape is None else _FROM_THE_FAULT]
        return dataclasses.replace(workload, caveats=(*workload.caveats, *caveats))

    def _of_inference(self) -> tuple[Workload, str]:
        tapes = list(self._inference.tapes.values())
        if (failure := first_failure(tapes)) is not None:
            raise CaptureError(not_captured(failure))
        has_blocks = any(tape.has_fp16_block for tape in tapes)
        workload = workload_of(tapes, self._loop.models, self.capture.surroundings, has_blocks)
        if has_blocks or not any(map(has_fp16_weights, models_of(tapes))):
            return workload, "autocast" if has_blocks else "inference"
        named = names_for(workload.build_model())
        return dataclasses.replace(
            workload, kept_in_fp32=tuple(name for name, one in named if _is_fp32(one))
        ), "inference"

    def _on_call(self, call: events.ModuleCall) -> Any:
        if not self._inference.is_on:
            self.capture.recorder.calls = None
        elif call.model is not None and self._request.mode == "inference" and self._inference.has_enough:
            self._loop.stop()
        return call.proceed()

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = reason
        self._loop.stop()


def _is_fp32(module: nn.Module) -> bool:
    """Whether it has weights, and none of them is FP16."""
    return next(module.parameters(), None) is not None and not has_fp16_weights(module)
