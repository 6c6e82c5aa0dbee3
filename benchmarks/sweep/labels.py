"""Measures whether a configuration trains in FP16, by training it. No scan has a say in the label."""

import dataclasses
import json
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

import fp16doctor
from benchmarks.sweep.configuration import Configuration, seed_everything

LABELS_FILE = Path(__file__).with_name("labels.json")
LABEL_SEED = 0
# So few that a short run memorises their random targets, which gives the loss somewhere to go.
TRAINING_BATCHES = 4
# Eight passes over them.
UPDATES = 8 * TRAINING_BATCHES
# With this many skipped steps, the applied ones can no longer be the majority.
TOO_MANY_SKIPS = UPDATES
# How far FP16's last loss may lie from FP32's, as a share of FP32's fall. Rounding alone sends the two runs down
# different paths, so they never agree exactly; a run that learns nothing has a gap of 1.
LARGEST_GAP = 0.25
# FP32's loss must fall by this share of its first value, or a run that learns nothing would end near it too.
SMALLEST_FALL = 0.02


@dataclass(frozen=True)
class Label:
    """Whether a configuration trains in FP16, with the measurements that say so.

    Each loss is the mean over one pass through the training batches. `gap` is the distance between the two last
    losses, as a share of FP32's fall. It and `fp16_last_loss` are None if the FP16 run stopped early.
    """

    label: Literal["trains", "fails"]
    reason: str | None
    fp32_first_loss: float
    fp32_last_loss: float
    fp16_last_loss: float | None
    gap: float | None
    applied_steps: int
    skipped_steps: int
    last_scale: float


@dataclass
class TrainingRun:
    """The loss at each applied step of a run, what its scaler did, and why it stopped early if it did."""

    losses: list[float] = field(default_factory=list)
    skipped_steps: int = 0
    scale: float = 1.0
    failure: str | None = None

    @property
    def first_loss(self) -> float:
        return statistics.fmean(self.losses[:TRAINING_BATCHES])

    @property
    def last_loss(self) -> float:
        return statistics.fmean(self.losses[-TRAINING_BATCHES:])


def measure_label(configuration: Configuration) -> Label:
    """Train in FP32 and in FP16 from the same weights and batches. Raises ValueError if FP32 itself does not learn."""
    fp32 = _train_in_fp32(configuration)
    fall = fp32.first_loss - fp32.last_loss
    if not fall > SMALLEST_FALL * abs(fp32.first_loss):
        change = f"{fp32.first_loss:.4g} to {fp32.last_loss:.4g}"
        raise ValueError(f"{configuration.name} cannot be labelled: its loss goes from {change} in FP32.")

    fp16 = _train_in_fp16(configuration)
    reason, last_loss, gap = fp16.failure, None, None
    if reason is None:
        last_loss = _rounded(fp16.last_loss)
        gap = round(abs(fp16.last_loss - fp32.last_loss) / fall, 4)
        if gap > LARGEST_GAP:
            reason = f"the loss ends at {fp16.last_loss:.4g}, and at {fp32.last_loss:.4g} in FP32"
    return Label(
        label="trains" if reason is None else "fails",
        reason=reason,
        fp32_first_loss=_rounded(fp32.first_loss),
        fp32_last_loss=_rounded(fp32.last_loss),
        fp16_last_loss=last_loss,
        gap=gap,
        applied_steps=len(fp16.losses),
        skipped_steps=fp16.skipped_steps,
        last_scale=fp16.scale,
    )


def load_labels() -> dict[str, Label]:
    if not LABELS_FILE.exists():
        return {}
    return {name: Label(**fields) for name, fields in json.loads(LABELS_FILE.read_text()).items()}


def save_labels(labels: dict[str, Label]) -> None:
    fields = {name: dataclasses.asdict(labels[name]) for name in sorted(labels)}
    LABELS_FILE.write_text(json.dumps(fields, indent=2) + "\n")


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _train_in_fp32(configuration: Configuration) -> TrainingRun:
    model, batches = configuration.build(LABEL_SEED)
    optimizer = torch.optim.AdamW(model.parameters(), configuration.learning_rate)
    run = TrainingRun()
    for update in range(UPDATES):
        optimizer.zero_grad()
        loss = _loss_at(update, configuration, model, batches)
        loss.backward()
        optimizer.step()
        run.losses.append(loss.item())
    return run


def _train_in_fp16(configuration: Configuration) -> TrainingRun:
    model, batches = configuration.build(LABEL_SEED)
    optimizer = torch.optim.AdamW(model.parameters(), configuration.learning_rate)
    precision = fp16doctor.apply(model, emulate_cuda=True)
    run = TrainingRun(scale=precision.scaler.get_scale())
    try:
        # A skipped step is tried again at the lower scale, so that both runs end after the same updates.
        while len(run.losses) < UPDATES and run.failure is None:
            optimizer.zero_grad()
            with precision.autocast():
                loss = _loss_at(len(run.losses), configuration, model, batches)
            precision.scaler.scale(loss).backward()
            precision.scaler.step(optimizer)
            precision.scaler.update()
            _record_step(run, loss.item(), model, precision)
    except Exception as error:
        run.failure = f"step {len(run.losses)} raises {describe_error(error)}"
    finally:
        precision.remove()
    return run


def _loss_at(update: int, configuration: Configuration, model: nn.Module, batches: list[Any]) -> torch.Tensor:
    # Seeding each update gives both precisions the same dropout and noise, whatever was skipped before.
    seed_everything(update)
    return configuration.loss(model, batches[update % TRAINING_BATCHES])


def _record_step(run: TrainingRun, loss: float, model: nn.Module, precision: fp16doctor.Precision) -> None:
    step, stats = len(run.losses), precision.stats()
    if stats["skipped_steps"] == run.skipped_steps:
        run.losses.append(loss)
    run.skipped_steps, run.scale = int(stats["skipped_steps"]), stats["scale"]

    if not math.isfinite(loss):
        run.failure = f"the loss is {loss} at step {step}"
    elif not all(weight.isfinite().all() for weight in model.parameters()):
        run.failure = f"a weight is not finite after step {step}"
    elif run.skipped_steps >= TOO_MANY_SKIPS:
        run.failure = f"the scaler skips {run.skipped_steps} steps and applies {len(run.losses)}"


def _rounded(loss: float) -> float:
    return float(f"{loss:.5g}")
