"""Opens the Optuna study for a model and its options, under a name that is a hash of both."""

import hashlib
import json
from typing import Any

import optuna
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from torch import Tensor

from fp16doctor.replay.summaries import versions
from fp16doctor.tuning.evaluator import TrialEvaluator

# Part of each study's name. Trials of another format stay in the storage, under their own name.
STUDY_FORMAT = 1


def open_study(
    storage: BaseStorage, sampler: BaseSampler, evaluator: TrialEvaluator, options: dict[str, Any], batches: int
) -> optuna.Study:
    """Resume the study for this model and these options, or create it.

    A study whose trials saw other batches, going by the FP32 losses of the first `batches`, is left as it is, and
    another is started beside it.
    """
    name = _study_name(evaluator, options)
    # Round, so that workers on other CPUs get the same digest.
    losses = _digest([f"{snapshot.loss:.4g}" for snapshot in evaluator.snapshots(batches)])
    study = optuna.create_study(storage=storage, sampler=sampler, study_name=name, load_if_exists=True)
    if "losses" not in study.user_attrs:
        study.set_user_attr("losses", losses)
    if study.user_attrs["losses"] == losses:
        return study
    return optuna.create_study(storage=storage, sampler=sampler, study_name=f"{name}-{losses}", load_if_exists=True)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _size(weight: Tensor) -> float:
    """The sum of a weight's magnitudes, as a fingerprint. One narrower than FP32 is sampled, to avoid a wide copy."""
    values = weight.detach()
    if values.is_meta:
        return 0.0
    return float(
        (values if values.element_size() >= 4 else values.reshape(-1)[:: values.numel() // 4096 + 1].float())
        .abs()
        .sum()
    )


def _study_name(evaluator: TrialEvaluator, options: dict[str, Any]) -> str:
    runner = evaluator.reference.runner
    first = evaluator.snapshots(1)[0]
    with evaluator.reference.at(first):
        # Weights and data may come from files that are not hashed. Round, so that workers on other CPUs agree.
        sizes = [f"{_size(weight):.3g}" for weight in runner.model.parameters()]
    identity = {
        "files": [hashlib.sha256(path.read_bytes()).hexdigest() for path in runner.workload.files if path.is_file()],
        "switches": evaluator.space.switches,
        "values": [f"{first.loss:.4g}", *sizes],
        "device": runner.device.type,
        "torch": versions()["torch"],
        "options": options,
    }
    return f"fp16doctor-{STUDY_FORMAT}-{_digest(identity)}"
