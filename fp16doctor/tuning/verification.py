"""Trains in FP32, in plain FP16 and under the map, from one seed and with the same random draws."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

from fp16doctor.analysis.exceptions import one_line
from fp16doctor.errors import reraise_if_not_numerical
from fp16doctor.recording.ops import OpRecorder
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.tuning import Curve
from fp16doctor.replay.batches import fresh
from fp16doctor.replay.opening import open_runner
from fp16doctor.replay.progress import OnProgress
from fp16doctor.replay.step import Step
from fp16doctor.replay.step_runner import Settings, StepRunner
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support.random_draws import seed_everything
from fp16doctor.workload.workload import Workload

# Transformers' default for fine-tuning.
_LEARNING_RATE = 5e-5
MADE_UP_OPTIMIZER = f"There is no build_optimizer(), so --verify trained with AdamW at {_LEARNING_RATE:g}."


def verify(
    workload: Workload, settings: Settings, found: PrecisionMap, steps: int, on_progress: OnProgress
) -> tuple[Curve, ...]:
    """Train for `steps` three times, and return the loss curves in the order "fp32", "fp16", "map"."""
    maps = {"fp32": None, "fp16": PrecisionMap(found.mode, dtype=found.dtype), "map": found}
    curves = []
    for name, precision_map in maps.items():
        losses: list[float] = []
        exception = None
        scaler = Scaler((precision_map or found).scaler, "cpu", precision_map is not None and found.scales_loss)
        with open_runner(workload, settings, trains=True) as runner:
            try:
                for loss in _train(runner, precision_map, scaler, steps, settings.seed):
                    losses.append(loss)
                    on_progress(f"Verifying: {name}", len(losses), steps)
            except Exception as error:
                reraise_if_not_numerical(error)
                exception = one_line(error)
        curves.append(Curve(name, tuple(losses), scaler.skipped_steps, exception))
    return tuple(curves)


def _train(
    runner: StepRunner, precision_map: PrecisionMap | None, scaler: Scaler, steps: int, seed: int
) -> Iterator[float]:
    """Train under the map, or with None in FP32, and yield each step's loss."""
    with contextlib.ExitStack() as undo:
        region, optimizer = undo.enter_context(runner.training(precision_map, _LEARNING_RATE))
        guards: list[OpRecorder] = []
        if precision_map is None:
            region, guard = undo.enter_context(runner.in_fp32())
            guards.append(guard)
        for number, batch in enumerate(itertools.islice(runner.endless_batches(), steps)):
            seed_everything(seed + number + 1)
            optimizer.zero_grad()
            # The plain recorder only makes the random draws the same in every precision.
            recorders = [OpRecorder(runner.tracker), *guards]
            step = Step(functools.partial(runner.loss, fresh(batch)), region, runner.tracker, recorders)
            loss = step.forward()
            step.backward(scaler.scale(loss.float()))
            scaler.step(optimizer)
            scaler.update()
            yield float(loss.detach())
