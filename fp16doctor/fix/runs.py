"""The two runs that `fix` makes of a workload apart from scans: one observed in FP16, and one sampled in FP32."""

import itertools

import torch

from fp16doctor.errors import reraise_if_not_numerical
from fp16doctor.fix.probes import Observer
from fp16doctor.recording.ranges import even_stride
from fp16doctor.records.observation import Fp32Results, Observation
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.replay.half_storage import mode_for_weights
from fp16doctor.replay.opening import open_runner
from fp16doctor.replay.reference import Reference
from fp16doctor.replay.step import StepSnapshot
from fp16doctor.replay.step_runner import Settings
from fp16doctor.workload.workload import Workload

# How many values are sampled from each parameter's gradient.
_SAMPLE_SIZE = 256


def observed(workload: Workload, settings: Settings, mode: str) -> Observation:
    """Run the steps in FP16 under an Observer. If a step raises, what was observed until then is kept."""
    observer = Observer()
    with open_runner(workload, settings, mode) as runner:
        plain = PrecisionMap(mode_for_weights(runner, mode), dtype=settings.dtype)
        for number, batch in enumerate(itertools.islice(runner.batches(), settings.steps)):
            with runner.step(StepSnapshot(number, batch, runner.save_state()), plain, observer) as step:
                try:
                    with observer.listening():
                        step.run()
                except Exception as error:
                    reraise_if_not_numerical(error)
    return observer.observation


def in_fp32(workload: Workload, settings: Settings, mode: str) -> Fp32Results:
    """Samples of each step's loss, outputs and gradients in FP32."""
    arrays: dict[str, object] = {}
    with open_runner(workload, settings, mode) as runner:
        for step in itertools.islice(Reference(runner).snapshots(), settings.steps):
            samples = {name: sample.values for name, sample in step.outputs.items()}
            gradients = [one[:: even_stride(len(one), _SAMPLE_SIZE)] for _, one in sorted(step.gradients.items())]
            samples |= {"gradients": torch.cat(gradients)} if gradients else {}
            arrays |= {f"{step.step} {name}": values.cpu().numpy() for name, values in samples.items()}
    return Fp32Results(arrays)
