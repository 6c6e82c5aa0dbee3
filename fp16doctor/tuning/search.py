"""One worker's loop over a study, which others may be working on too."""

import contextlib
import os
import socket
import time
from datetime import datetime

import optuna
import psutil
from optuna.trial import FrozenTrial, TrialState

from fp16doctor.tuning.evaluator import TrialEvaluator
from fp16doctor.tuning.plan import Result
from fp16doctor.tuning.sampler import PlanSampler, finished_trials, outcome_of, record

_POLL_SECONDS = 0.2
# A trial on another machine that takes this many times the longest so far is taken to have died with its worker.
_PATIENCE = 4
_LEAST_WAIT_SECONDS = 120.0


class _OutOfTime(Exception):
    """Ends a trial from inside, once the time limit has passed."""


def search(
    study: optuna.Study, sampler: PlanSampler, evaluator: TrialEvaluator, most_trials: int, deadline: float | None
) -> Result:
    """Run trials until the plan ends or a budget is spent.

    `most_trials` counts different sets of switches, and `deadline` is on the clock of `time.monotonic`.
    """

    def checkpoint() -> None:
        if deadline is not None and time.monotonic() > deadline:
            raise _OutOfTime

    evaluator.checkpoint = checkpoint
    first_seen: dict[int, float] = {}
    try:
        while True:
            finished = finished_trials(study)
            step = sampler.advance(finished, _live_trials(study, finished, first_seen))
            if isinstance(step, Result):
                return step
            checkpoint()
            if step is None:
                time.sleep(_POLL_SECONDS)
                continue
            tried = {sampler.candidate_of(trial).switches for trial in finished}
            if step.switches not in tried and len(tried) >= most_trials:
                return _best_so_far(study, sampler, evaluator, f"Nothing passed within {most_trials} trials.")
            _run_trial(study, sampler, evaluator)
    except _OutOfTime:
        return Result(None, "No map was proved within the time limit. Run tune again to resume.", {})


def _run_trial(study: optuna.Study, sampler: PlanSampler, evaluator: TrialEvaluator) -> None:
    trial = study.ask()
    try:
        trial.set_user_attr("worker", [socket.gethostname(), os.getpid()])
        candidate = sampler.suggest(trial)
        record(trial, evaluator(candidate))
    except BaseException:
        with contextlib.suppress(Exception):
            study.tell(trial, state=TrialState.FAIL)
        raise
    study.tell(trial, evaluator.space.cost(candidate.switches))


def _best_so_far(study: optuna.Study, sampler: PlanSampler, evaluator: TrialEvaluator, failure: str) -> Result:
    """Prove the cheapest set that has passed, when the trials run out. It may not be minimal, but it is a cure."""
    passed = [trial for trial in finished_trials(study) if outcome_of(trial).passed]
    best = sampler.candidate_of(min(passed, key=lambda trial: trial.value or 0.0)) if passed else None
    if best is not None and best.switches != evaluator.space.everything:
        proof = best._replace(stage="proof")
        sampler.propose(proof)
        _run_trial(study, sampler, evaluator)
        if outcome_of(finished_trials(study)[-1]).passed:
            reason = "In the cheapest set that passed before --trials ran out."
            return Result(proof, None, dict.fromkeys(best.switches, reason))
    return Result(None, f"{failure} Raise --trials to resume.", {})


def _live_trials(study: optuna.Study, finished: list[FrozenTrial], first_seen: dict[int, float]) -> list[FrozenTrial]:
    """The running trials whose workers seem to be alive. A killed worker leaves its trial marked as running."""
    longest = max((trial.duration.total_seconds() for trial in finished if trial.duration), default=0.0)
    live = []
    for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
        host, pid = trial.user_attrs.get("worker", (None, None))
        # By our own clock, as another machine's may differ.
        waited = time.monotonic() - first_seen.setdefault(trial.number, time.monotonic())
        if host == socket.gethostname():
            alive = _is_running(pid, trial.datetime_start)
        else:
            alive = waited < max(_PATIENCE * longest, _LEAST_WAIT_SECONDS)
        if alive:
            live.append(trial)
    return live


def _is_running(pid: int, trial_start: datetime | None) -> bool:
    """Whether another process on this machine, the one that started the trial, is still running."""
    try:
        process = psutil.Process(pid)
        # A later process may have been given the same number.
        same = trial_start is None or process.create_time() <= trial_start.timestamp() + 1
        return pid != os.getpid() and same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
