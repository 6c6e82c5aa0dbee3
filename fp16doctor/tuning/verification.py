"""Trains in FP32, in plain FP16 and under the map, from one seed and with the same random draws."""

import itertools
from collections.abc import Iterator

from fp16doctor.execution.progress import OnProgress
from fp16doctor.execution.step_runner import Settings, StepRunner, open_runner
from fp16doctor.execution.tracing import reraise_unless_the_steps
from fp16doctor.recording.ops import OpRecorder
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.scaling import ScalerSettings
from fp16doctor.records.tuning import Curve
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support.random_draws import seed_everything
from fp16doctor.workload.workload import Workload

# Transformers' default for fine-tuning.
_LEARNING_RATE = 5e-5
MADE_UP_OPTIMIZER = f"There is no build_optimizer(), so --verify trained with AdamW at {_LEARNING_RATE:g}."
# A stock GradScaler has no floor.
_STOCK_SCALER = ScalerSettings(min_scale=2.0**-126)


def verify(
    workload: Workload, settings: Settings, found: PrecisionMap, steps: int, on_progress: OnProgress
) -> tuple[Curve, ...]:
    maps = {"fp32": None, "fp16": PrecisionMap(found.mode, scaler=_STOCK_SCALER), "map": found}
    curves = []
    for name, precision_map in maps.items():
        losses: list[float] = []
        scaler, exception = Scaler((precision_map or found).scaler, "cpu", enabled=precision_map is not None), None
        with open_runner(workload, settings) as runner:
            try:
                for loss in _train(runner, precision_map, scaler, steps, settings.seed):
                    losses.append(loss)
                    on_progress(f"Verifying: {name}", len(losses), steps)
            except Exception as error:
                reraise_unless_the_steps(error)
                exception = f"{type(error).__name__}: {error}"
        curves.append(Curve(name, tuple(losses), scaler.skipped_steps, exception))
    return tuple(curves)


def _train(
    runner: StepRunner, precision_map: PrecisionMap | None, scaler: Scaler, steps: int, seed: int
) -> Iterator[float]:
    with runner.training(precision_map, _LEARNING_RATE) as (region, optimizer):
        for step, batch in enumerate(itertools.islice(runner.endless_batches(), steps)):
            seed_everything(seed + step + 1)
            optimizer.zero_grad()
            recorder = OpRecorder(runner.tracker)
            loss = runner.forward(batch, region, recorder)
            with recorder:
                scaler.scale(loss.float()).backward()
            scaler.step(optimizer)
            scaler.update()
            yield float(loss.detach())
