"""Runs the original model on a workload's batches, and sets some of the calls aside for the proof."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from fp16doctor.errors import InputError, UserCodeError
from fp16doctor.export import calls
from fp16doctor.export.calls import Call
from fp16doctor.export.trials import Trials
from fp16doctor.recording.state import ModelState
from fp16doctor.replay.progress import OnProgress
from fp16doctor.replay.step_runner import StepRunner


class Sample(NamedTuple):
    """The model's calls on a workload. `trials` holds them all, with their outputs; `seen` are those for the solver."""

    trials: Trials
    seen: list[Call]
    # The weights that the loss code or the script reads by itself.
    read_outside: set[str]
    has_failed_to_generate: bool


def sample(runner: StepRunner, model: nn.Module, batches: Iterable[Any], on_progress: OnProgress) -> Sample:
    """Run the original model on the distinct batches, and split its calls between the solver and the proof.

    The solver gets the first half of the batches, and the first call of each part of the model.
    """
    groups, read_outside = _calls_by_batch(runner, model, list(batches))
    groups = list({tuple(call.fingerprint for call in group): group for group in groups}.values())
    if not groups:
        raise InputError("batches() gave no batch.")
    trials, seen, middle, has_failed = Trials(runner, model), list[Call](), math.ceil(len(groups) / 2), False
    for done, group in enumerate(groups):
        on_progress("Running the original", done, len(groups))
        before = len(trials.calls)
        for call in group:
            trials.add(call)
        # Generating costs a forward pass a token, so it is done for only one batch of each half.
        if done in (0, middle) and (prompts := next(filter(None, (call.prompts for call in group)), None)):
            try:
                trials.add(calls.of_generation(prompts))
            except UserCodeError:
                has_failed = True
        kinds = {call.kind for call in seen}
        seen += [call for call in trials.calls[before:] if done < middle or call.kind not in kinds]
    return Sample(trials, seen, read_outside, has_failed)


def _calls_by_batch(runner: StepRunner, model: nn.Module, batches: list[Any]) -> tuple[list[list[Call]], set[str]]:
    """The model's calls, grouped by batch, and the names of the weights that are read outside them.

    In a script, each call counts as a batch. The model is left as it was before the first call.
    """
    if runner.workload.infer is not None:
        return [[calls.of_infer(runner, model, batch)] for batch in batches], set()
    start, recorder = ModelState(model), calls.CallRecorder(runner, model)
    groups = [recorder.calls_in(batch) for batch in batches]
    start.restore()
    if runner.workload.is_captured:
        for taped in (taped for tape in reversed(batches) for taped in reversed(tape.calls)):
            if taped.models and taped.state is not None:
                taped.state.restore()
        groups = [[call] for group in groups for call in group]
    return groups, recorder.read_outside
