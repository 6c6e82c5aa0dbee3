"""What each command has done in the worker process, where the user's code runs. Only records come back.

The command's own process imports this module too, so each job imports torch for itself.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from fp16doctor.diagnosis.engine import diagnose
from fp16doctor.diagnosis.selection import Selection
from fp16doctor.errors import users_traceback
from fp16doctor.launch.script import Ending, Script
from fp16doctor.launch.worker import Link
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.report import Report
from fp16doctor.records.request import Request
from fp16doctor.records.timing import Bench
from fp16doctor.records.tuning import Proof, Tuning

if TYPE_CHECKING:
    from fp16doctor.replay.step_runner import Settings
    from fp16doctor.workload.workload import Workload

Result = TypeVar("Result")


def scan(request: Request, given: PrecisionMap | None, selection: Selection, link: Link) -> Report:
    """Raises CaptureError if a script's steps cannot be captured."""
    from fp16doctor.scanning import scan as scanning

    settings, on_progress = _settings(request), link.service("progress").update

    def work(workload: "Workload") -> Report:
        return scanning.scan(workload, settings, given, request.mode, selection, on_progress)

    return _with_workload(request, request.steps, work, link)


def tune(request: Request, options: dict[str, Any], link: Link) -> Tuning:
    """`options` are those of the search. The study is kept by the command, which alone may write to the disk."""
    from fp16doctor.tuning import tuner

    settings, on_progress = _settings(request), link.service("progress").update
    search = tuner.Options(request.mode, storage=link.service("storage"), **options)
    # The proof takes as many steps again.
    return _with_workload(request, 2 * request.steps, lambda one: tuner.tune(one, settings, search, on_progress), link)


def prove(request: Request, found: PrecisionMap, amp: bool, link: Link) -> Proof:
    """Run the script under the map that `tune` has found for it."""
    from fp16doctor.listeners.following import follow
    from fp16doctor.listeners.run.proof import ProofListener

    link.service("progress").update("Running the script under the map", 0, None)
    proof = ProofListener(_script(request), request, found, amp)
    return follow(_script(request), proof.listen, lambda ending: proof.result(ending.crash), link)


def bench(request: Request, given: PrecisionMap | None, sizes: list[int], timeout: float, link: Link) -> Bench:
    from fp16doctor.bench import sweep
    from fp16doctor.workload import sources

    workload = sources.load(sources.Source(request.target, **request.loading))
    return sweep.bench(workload, _settings(request), given, sizes, timeout, link.service("progress").update)


def watch(request: Request, selection: Selection, not_captured: str | None, link: Link) -> Report:
    """`not_captured` is the reason why a scan has fallen back on watching."""
    from fp16doctor.listeners.following import follow
    from fp16doctor.listeners.watch.runner import Watch

    watching = Watch(_script(request), request.steps + request.skip, request.device, not_captured)

    def conclude(ending: Ending) -> Report:
        if ending.crash is not None:
            link.service("progress").show(users_traceback(ending.crash))
        return diagnose(watching.profile(ending.crash), selection)

    follow(_script(request), watching.listen, conclude, link)


def _with_workload(request: Request, steps: int, work: Callable[["Workload"], Result], link: Link) -> Result:
    """A Workload holds closures, so the work on it is done here, in the middle of the script that was captured."""
    from fp16doctor.listeners.capture import loading
    from fp16doctor.listeners.capture.capture import Capture
    from fp16doctor.listeners.following import follow
    from fp16doctor.workload import sources

    source, script = sources.Source(request.target, **request.loading), _script(request)
    if not loading.is_script(source, request):
        return work(sources.load(source, request.mode == "inference"))
    capture = Capture(steps, request.skip, request.device, script.package)
    is_certain = request.is_module or request.is_script
    return follow(
        script, capture.listen, lambda ending: work(loading.captured(capture, script, ending, source, is_certain)), link
    )


def _script(request: Request) -> Script:
    return Script(request.target, request.arguments, request.is_module)


def _settings(request: Request) -> "Settings":
    from fp16doctor.replay.step_runner import Settings

    return Settings(request.steps, request.seed, request.device, request.dtype)
