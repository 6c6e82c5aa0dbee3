"""What `fix` has done in a worker process. Each run starts from the same seed, so that two can be compared."""

import dataclasses
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from fp16doctor import jobs
from fp16doctor.launch.worker import Link, Services
from fp16doctor.records.fixing import Fp32Results, Observation
from fp16doctor.records.request import Request

if TYPE_CHECKING:
    from fp16doctor.loop.loop import Loop
    from fp16doctor.workload.workload import Workload

# An edit acts on every step alike, so a few show what it does in FP32.
_FP32_STEPS = 2


def seeded(seed: int, is_probed: bool, job: Callable[[Link], Any], link: Link) -> Any:
    if is_probed and "torch" not in sys.modules:
        # TorchScript cannot compile a probe.
        os.environ["PYTORCH_JIT"] = "0"
    from fp16doctor.torch_support.random_draws import seed_everything

    seed_everything(seed)
    return job(link)


def observe(request: Request, link: Link) -> Observation:
    """Run the program in FP16, and collect what its probes see."""
    if jobs._is_script(request):
        jobs._follow(request, partial(_listen_to_observe, request), link)
    return jobs._with_workload(request, request.steps, partial(_observe_workload, request), link)


def _observe_workload(request: Request, _: Services, workload: "Workload", mode: str) -> Observation:
    from fp16doctor.fix import runs

    return runs.observed(workload, jobs._settings(request), mode)


def _listen_to_observe(request: Request, loop: "Loop", link: Services) -> jobs.Conclude[Observation]:
    from fp16doctor.fix.probes import Observer
    from fp16doctor.listeners.scan.listener import ScanListener

    observer = Observer()
    loop.hold(observer)
    loop.hold(observer.listening())
    listener = ScanListener(loop, jobs._script(request), request, None, compares=False)

    def conclude(ending: Any) -> Observation:
        if listener.live.listener.models.calls or listener.count:
            return observer.observation
        return _observe_workload(request, link, jobs._as_model_file(request, ending), request.mode)

    return conclude


def in_fp32(request: Request, link: Link) -> Fp32Results:
    few = dataclasses.replace(request, steps=_FP32_STEPS, skip=0)
    return jobs._with_workload(few, few.steps, partial(_workload_in_fp32, few), link)


def _workload_in_fp32(request: Request, _: Services, workload: "Workload", mode: str) -> Fp32Results:
    from fp16doctor.fix import runs

    return runs.in_fp32(workload, jobs._settings(request, workload), mode)
