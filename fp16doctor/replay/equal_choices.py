"""Takes the noise of flipped discrete choices out of a comparison, unless the flips are themselves the fault."""

import dataclasses

from fp16doctor.analysis import choices as judge
from fp16doctor.analysis.errors_from_fp32 import GradientErrors, against_spread
from fp16doctor.analysis.thresholds import MASK_MAGNITUDE, SCORE_TOLERANCE
from fp16doctor.recording import outputs
from fp16doctor.recording.choices import Choices, ChoiceScript
from fp16doctor.recording.ops import OpRecorder
from fp16doctor.recording.outputs import OutputSampler, OutputSamples
from fp16doctor.records.facts import ChangedChoice
from fp16doctor.replay.half_runs import HalfRun, HalfRunner
from fp16doctor.replay.step import StepSnapshot


def with_fp32_choices(
    half_runner: HalfRunner, snapshot: StepSnapshot, choices: Choices, scale: float
) -> tuple[StepSnapshot, HalfRun] | None:
    """Run the step in FP16 with FP32's discrete choices, apart from those where FP16's own are the fault.

    Gives a snapshot whose every run repeats those choices, and its FP16 run. None if FP16 chooses as FP32 does.
    """
    replayed = _scripted(snapshot, choices, [])
    run = half_runner.run(replayed, scale)
    if not run.changed_choices or run.errors is None:
        return None
    if doubtful := [choice for choice in run.changed_choices if judge.is_doubtful(choice)]:
        freed = _scripted(snapshot, choices, doubtful)
        (loss, samples), (replayed_loss, wanted) = _forward(half_runner, freed), _forward(half_runner, replayed)
        errors = GradientErrors(against_spread(outputs.compare(samples, wanted, -MASK_MAGNITUDE)))
        if judge.changes_the_step(errors, loss, replayed_loss):
            replayed, run = freed, half_runner.run(freed, scale)
    return None if run.errors is None else (replayed, run)


def _scripted(snapshot: StepSnapshot, choices: Choices, harmful: list[ChangedChoice]) -> StepSnapshot:
    script = ChoiceScript(choices, SCORE_TOLERANCE, frozenset(choice.site for choice in harmful))
    # Noise floors depend on the script, and `tune` asks for the same ones in trial after trial.
    floors = snapshot.scripted_noise_floors.setdefault(script.free, [])
    return dataclasses.replace(snapshot, script=script, harmful_choices=harmful, noise_floors=floors)


def _forward(half_runner: HalfRunner, snapshot: StepSnapshot) -> tuple[float, OutputSamples]:
    runner = half_runner.runner
    sampler = OutputSampler(runner.tracker, inner=True, needs_grad=runner.has_gradients)
    with runner.step(snapshot, half_runner.map, OpRecorder(runner.tracker), [sampler.on_output]) as step:
        return float(step.forward().detach()), sampler.samples
