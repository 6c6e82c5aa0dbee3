"""The part of each command that runs in the worker process, with the user's code. Each job returns a plain record.

A job on a script never returns: `_follow` sends its result to the command. Each `_listen_to_*` function attaches
listeners to the script's Loop, and returns the function that makes that result once the script has stopped.

The command's own process imports this module too, so each job imports torch for itself.
"""

import dataclasses
import math
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from fp16doctor.diagnosis.engine import diagnose
from fp16doctor.diagnosis.selection import Selection
from fp16doctor.errors import InputError, users_traceback
from fp16doctor.launch.script import Ending, Script
from fp16doctor.launch.worker import Link, Services
from fp16doctor.records.export import Export
from fp16doctor.records.observation import Fp32Results, Observation
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.report import Report
from fp16doctor.records.request import Request
from fp16doctor.records.timing import Bench
from fp16doctor.records.tuning import Proof, Tuning

if TYPE_CHECKING:
    from fp16doctor.listeners.following import Listen
    from fp16doctor.loop.loop import Loop
    from fp16doctor.replay.step_runner import Settings, StepRunner
    from fp16doctor.workload.sources import Source
    from fp16doctor.workload.workload import Workload

Result = TypeVar("Result")
# What a command does with a workload, given the mode. It must pickle, like each `_listen_to_*`, to reach other ranks.
Work = Callable[[Services, "Workload", str], Result]
Conclude = Callable[[Ending], Result]
# An edit acts on every step alike, so a few steps are enough to show what it changes in FP32.
_FP32_STEPS = 2


def scan(request: Request, given: PrecisionMap | None, selection: Selection, link: Link) -> Report:
    """Scan a model file or a script, under the map `given` if there is one."""
    # An unedited script cannot run in these modes or in bfloat16, so its steps are captured and replayed instead.
    is_hypothetical = request.dtype != "fp16" or request.mode in ("master", "memory-efficient")
    if is_hypothetical and request.until_fault:
        raise InputError("--until-fault runs the script as it is written, so it takes no other --mode or --dtype.")
    if is_hypothetical or not _is_script(request):
        return _with_workload(request, request.steps, partial(_scan_workload, request, given, selection), link)
    # Bad options are refused before the script starts.
    _settings(request)
    return _follow(request, partial(_listen_to_scan, request, given, selection, time.monotonic()), link)


def _scan_workload(
    request: Request, given: PrecisionMap | None, selection: Selection, link: Services, workload: "Workload", mode: str
) -> Report:
    from fp16doctor.scanning import scan as scanning
    from fp16doctor.scanning.first_finding import FirstFinding
    from fp16doctor.scanning.untested import NOT_RUN

    workload = dataclasses.replace(workload, caveats=workload.caveats + (NOT_RUN,) * workload.is_captured)
    progress, settings = link.service("progress"), _settings(request, workload)
    first = FirstFinding(selection, progress.show)
    return scanning.scan(
        workload, settings, given, mode, selection, progress.update, try_export=_try_export, on_fault=first
    )


def _try_export(runner: "StepRunner", steps: set[int]) -> bool:
    """Whether `export` would cure the fault. Imported late, so that SciPy loads only after a fault in inference."""
    from fp16doctor.export.exporter import would_work

    return would_work(runner, steps)


def _listen_to_scan(
    request: Request, given: PrecisionMap | None, selection: Selection, launched: float, loop: "Loop", link: Services
) -> Conclude[Report]:
    from fp16doctor.listeners import targets
    from fp16doctor.listeners.scan.listener import ScanListener
    from fp16doctor.listeners.scan.long_run import LongRun
    from fp16doctor.scanning.first_finding import FirstFinding
    from fp16doctor.scanning.script import ScriptScan

    script, progress, long_run = _script(request), link.service("progress"), LongRun(link)
    started, listener = time.perf_counter(), ScanListener(loop, script, request, given, on_progress=long_run.tick)
    # Ranks start at different moments, and must run out of time at the same step.
    listener.deadline = launched + (request.timeout or math.inf)

    def conclude(ending: Ending) -> Report:
        if not listener.live.listener.models.calls and not listener.count and listener.obstacle is None:
            return _scan_workload(request, given, selection, link, _as_model_file(request, ending), request.mode)
        targets.refuse_loading_options(script, _source(request))
        crash = ending.crash
        if crash is not None and (emptied := long_run.emptied_file_read_by(crash)) is not None:
            crash, listener.obstacle = None, f"The script was stopped as it read {emptied}, which we had emptied."
        if crash is not None:
            progress.show(users_traceback(crash))
        first = FirstFinding(selection, progress.show)
        return ScriptScan(listener, script, selection, progress.update, _try_export, first).report(crash, started)

    return conclude


def tune(request: Request, options: dict[str, Any], link: Link) -> Tuning:
    """Search for a precision map. `options` are the fields of `tuner.Options`.

    The study's storage stays in the command's process, which alone may write to the disk.
    """
    from fp16doctor.tuning import tuner

    # Bad options are refused before the user's code starts.
    tuner.Options(request.mode, **options)
    # The proof takes as many steps again.
    return _with_workload(request, 2 * request.steps, partial(_tune_workload, request, options), link)


def _tune_workload(
    request: Request, options: dict[str, Any], link: Services, workload: "Workload", mode: str
) -> Tuning:
    from fp16doctor.tuning import tuner

    search = tuner.Options(mode, storage=link.service("storage"), **options)
    return tuner.tune(workload, _settings(request, workload), search, link.service("progress").update)


def prove(request: Request, found: PrecisionMap, amp: bool, link: Link) -> Proof:
    """Run the script under the map that `tune` has found for it."""
    link.service("progress").update("Running the script under the map", 0, None)
    _follow(request, partial(_listen_to_prove, request, found, amp), link)


def _listen_to_prove(request: Request, found: PrecisionMap, amp: bool, loop: "Loop", _: Services) -> Conclude[Proof]:
    from fp16doctor.listeners.capture.stored_fault import StoredFault
    from fp16doctor.listeners.scan.listener import ScanListener
    from fp16doctor.listeners.scan.proof import proof_of

    if request.fault_file is not None:
        StoredFault(loop, Path(request.fault_file), lambda _: loop.stop())
    longer = dataclasses.replace(request, steps=2 * request.steps)
    listener = ScanListener(loop, _script(request), longer, found, amp, compares=False)
    return lambda ending: proof_of(listener, ending.crash)


def export(request: Request, folder: str, link: Link) -> Export:
    """Write the model's new weights into `folder`, which the command publishes if they are proved."""
    from fp16doctor.export.networks import QUANTISED

    if request.loading.get("load_in_4bit"):
        raise InputError(f"--load-in-4bit quantises the model. {QUANTISED}")
    # The proof takes as many steps again.
    longer = dataclasses.replace(request, steps=2 * request.steps)
    work = partial(_export_workload, request, folder)
    if not _is_script(request):
        return _with_workload(longer, longer.steps, work, link)
    _settings(request)
    return _follow(request, partial(_listen_to_export, longer, work), link)


def _listen_to_export(request: Request, work: Work[Export], loop: "Loop", link: Services) -> Conclude[Export]:
    from fp16doctor.export.kept_range import keep_range
    from fp16doctor.loop import events

    caveats: set[str] = set()

    def on_optimizer(call: events.NewOptimizer) -> Any:
        caveats.add("The script trains. These are the weights that it starts from, not those that it ends with.")
        return call.proceed()

    def with_caveats(link: Services, workload: "Workload", mode: str) -> Export:
        return work(link, dataclasses.replace(workload, caveats=(*workload.caveats, *caveats)), mode)

    keep_range(loop)
    loop.on(events.NewOptimizer, on_optimizer)
    return _listen_to_record(request, request.steps, with_caveats, loop, link)


def _export_workload(request: Request, folder: str, link: Services, workload: "Workload", _: str) -> Export:
    from fp16doctor.export import exporter
    from fp16doctor.runtime.parallel import is_distributed

    if is_distributed():
        raise InputError("The script runs as several ranks, which would all write the folder. Export from one process.")
    return exporter.export(workload, _settings(request), Path(folder), link.service("progress").update)


def bench(request: Request, given: PrecisionMap | None, sizes: list[int], timeout: float, link: Link) -> Bench:
    from fp16doctor.bench import sweep
    from fp16doctor.workload import sources

    workload = sources.load(_source(request))
    return sweep.bench(workload, _settings(request), given, sizes, timeout, link.service("progress").update)


def watch(request: Request, selection: Selection, link: Link) -> Report:
    _follow(request, partial(_listen_to_watch, request, selection), link)


def _listen_to_watch(request: Request, selection: Selection, loop: "Loop", link: Services) -> Conclude[Report]:
    from fp16doctor.listeners.watch.runner import watch_steps

    profile = watch_steps(loop, _script(request), request.steps)

    def conclude(ending: Ending) -> Report:
        if ending.crash is not None:
            link.service("progress").show(users_traceback(ending.crash))
        return diagnose(profile(ending.crash), selection)

    return conclude


def seeded(seed: int, is_probed: bool, job: Callable[[Link], Result], link: Link) -> Result:
    """Do one of `fix`'s jobs. Each starts from the same seed, so that two runs of a script can be compared."""
    if is_probed and "torch" not in sys.modules:
        # TorchScript cannot compile a probe.
        os.environ["PYTORCH_JIT"] = "0"
    from fp16doctor.torch_support.random_draws import seed_everything

    seed_everything(seed)
    return job(link)


def observe(request: Request, link: Link) -> Observation:
    """Run the program in FP16, and collect what the probes that `fix` has put in its source see."""
    if _is_script(request):
        _follow(request, partial(_listen_to_observe, request), link)
    return _with_workload(request, request.steps, partial(_observe_workload, request), link)


def _observe_workload(request: Request, _: Services, workload: "Workload", mode: str) -> Observation:
    from fp16doctor.fix import runs

    return runs.observed(workload, _settings(request), mode)


def _listen_to_observe(request: Request, loop: "Loop", link: Services) -> Conclude[Observation]:
    from fp16doctor.fix.probes import Observer
    from fp16doctor.listeners.scan.listener import ScanListener

    observer = Observer()
    loop.hold(observer)
    loop.hold(observer.listening())
    listener = ScanListener(loop, _script(request), request, None, compares=False)

    def conclude(ending: Ending) -> Observation:
        if listener.live.listener.models.calls or listener.count:
            return observer.observation
        return _observe_workload(request, link, _as_model_file(request, ending), request.mode)

    return conclude


def in_fp32(request: Request, link: Link) -> Fp32Results:
    """Run the program's first steps in FP32 and sample the results, so that `fix` can check that a patch keeps them."""
    few = dataclasses.replace(request, steps=_FP32_STEPS, skip=0)
    return _with_workload(few, few.steps, partial(_workload_in_fp32, few), link)


def _workload_in_fp32(request: Request, _: Services, workload: "Workload", mode: str) -> Fp32Results:
    from fp16doctor.fix import runs

    return runs.in_fp32(workload, _settings(request, workload), mode)


def _with_workload(request: Request, steps: int, work: Work[Result], link: Link) -> Result:
    """Load the target as a Workload, or capture `steps` steps if it is a script, and do `work` on it.

    A Workload holds closures and cannot be sent to the command, so the work is done in this process.
    """
    from fp16doctor.workload import sources

    _settings(request)
    if not _is_script(request):
        return work(link, sources.load(_source(request), request.mode == "inference"), request.mode)
    return _follow(request, partial(_listen_to_record, request, steps, work), link)


def _listen_to_record(
    request: Request, steps: int, work: Work[Result], loop: "Loop", link: Services
) -> Conclude[Result]:
    """Capture the script's steps as a Workload, and conclude by doing `work` on it."""
    import torch

    from fp16doctor.listeners import targets
    from fp16doctor.listeners.capture.recording import ScriptRecording

    recording = ScriptRecording(loop, _script(request), request, steps)

    @torch.inference_mode(False)
    def conclude(ending: Ending) -> Result:
        if not recording.has_begun:
            return work(link, _as_model_file(request, ending), request.mode)
        targets.refuse_loading_options(_script(request), _source(request))
        return work(link, *recording.workload(ending.crash))

    return conclude


def _follow(request: Request, listen: "Listen", link: Link) -> NoReturn:
    from fp16doctor.listeners.following import follow

    follow(_script(request), request.launched_with, listen, link)


def _is_script(request: Request) -> bool:
    from fp16doctor.listeners import targets

    return targets.is_script(_source(request), request)


def _as_model_file(request: Request, ending: Ending) -> "Workload":
    """Load the target as a model file, after it has been run as a script and has called no model."""
    from fp16doctor.listeners import targets

    return targets.without_a_model(_script(request), ending, _source(request), request.is_module or request.is_script)


def _source(request: Request) -> "Source":
    from fp16doctor.workload.sources import Source

    return Source(request.target, **request.loading)


def _script(request: Request) -> Script:
    return Script(request.target, request.arguments, request.is_module)


def _settings(request: Request, workload: "Workload | None" = None) -> "Settings":
    """Build and validate the replay's settings. A captured inference run counts its tapes, not `request.steps`.

    Each of those tapes holds many steps.
    """
    from fp16doctor.replay.step_runner import Settings

    steps = len(list(workload.batches())) if workload is not None and workload.is_inference else request.steps
    return Settings(steps, request.seed, request.device, request.dtype)
