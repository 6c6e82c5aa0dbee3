"""Measures what FP16 storage does to weights, buffers and their updates."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from fp16doctor.analysis.peaks import peak_without_masks
from fp16doctor.analysis.repeats import median_signals
from fp16doctor.analysis.thresholds import TOLERANCE
from fp16doctor.formats import HALF
from fp16doctor.identity import IdentityDict
from fp16doctor.recording.op_measurements import extremes_of
from fp16doctor.recording.ranges import MOST_COUNTED, even_stride
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Signal, Site
from fp16doctor.replay.step_runner import StepRunner
from fp16doctor.runtime.half_buffers import stays_fp32
from fp16doctor.runtime.half_weights import with_tied_owners
from fp16doctor.torch_support.tensors import has_values

_SAMPLE = 4096


def bad_casts(modules: Mapping[nn.Module, str], mode: str) -> list[Signal]:
    """A signal for each weight or buffer of these modules that overflows or loses its values in FP16."""
    signals = []
    for module, name in modules.items():
        buffers = [
            (key, buffer)
            for key, buffer in module.named_buffers(recurse=False)
            if mode == "inference" or not stays_fp32(module, buffer)
        ]
        for key, tensor in (*module.named_parameters(recurse=False), *buffers):
            if not has_values(tensor) or tensor.dtype not in (torch.float32, torch.bfloat16):
                continue
            values = tensor.detach()
            peak = peak_without_masks(None, extremes_of(values))
            sample = values.reshape(-1)[:: even_stride(values.numel(), MOST_COUNTED)]
            kept = sample[sample.abs() <= peak].double()
            error = 1.0 if peak > HALF.largest else float((kept.to(HALF.dtype) - kept).norm() / kept.norm())
            if error > TOLERANCE:
                signals.append(
                    Signal("bad-cast", Site("_to_copy", name), {"tensor": key, "peak": peak, "error": error})
                )
    return signals


def lost_share(before: Tensor, change: Tensor, moving: Tensor) -> float | None:
    """Of the values that should move, the share that FP16 would leave where they are."""
    stuck = (before.to(HALF.dtype).float() + change).to(HALF.dtype) == before.to(HALF.dtype)
    return float(stuck[moving].float().mean()) if moving.any() else None


@contextlib.contextmanager
def watching_step(optimizer: torch.optim.Optimizer, weights: list[Tensor], template: Signal) -> Iterator[list[Signal]]:
    """Measure what FP16 weights and state would lose of the optimizer step that is made inside this block.

    The list that it gives is filled when the block ends.
    """
    weights = [weight for weight in weights if weight.grad is not None and has_values(weight.grad)]
    signals: list[Signal] = []
    if not weights:
        yield signals
        return

    def signal(kind: str, **values: float) -> Signal:
        return Signal(kind, template.site, template.values | values, "optimizer", template.step)

    before = _sampled(weights)
    gradients = _sampled([weight.grad for weight in weights if weight.grad is not None])
    yield signals
    moving = gradients != 0
    eps = min((group["eps"] for group in optimizer.param_groups if isinstance(group.get("eps"), float)), default=None)
    if eps is not None and moving.any():
        group = optimizer.param_groups[0]
        weight_of_new = 1 - float(group["betas"][1] if "betas" in group else group.get("alpha", 0.0))
        share = float((gradients[moving].square() * weight_of_new < HALF.flushes_to_zero).float().mean())
        signals.append(signal("optimizer-range", eps=eps, share=share))
    stuck = lost_share(before, _sampled(weights) - before, moving)
    # A warm-up starts from a rate of zero.
    if stuck is not None and any(float(group.get("lr") or 0) > 0 for group in optimizer.param_groups):
        signals.append(signal("small-update", share=stuck))


def _sampled(tensors: list[Tensor]) -> Tensor:
    return torch.cat(
        [tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE + 1].float().cpu() for tensor in tensors]
    )


class HalfModeWatch:
    """Reads from the FP32 run what would be lost if these modules were stored in FP16."""

    def __init__(self, modules: Mapping[nn.Module, str]) -> None:
        self.signals: list[Signal] = []
        self._modules = modules

    @contextlib.contextmanager
    def stepping(self, optimizer: torch.optim.Optimizer, step: int) -> Iterator[None]:
        """Wrap one optimizer step of the FP32 run."""
        weights: list[Tensor] = [weight for module in self._modules for weight in module.parameters(recurse=False)]
        template = Signal("", Site("step", ""), {"optimizer": "prepared"}, step=step)
        with watching_step(optimizer, weights, template) as signals:
            yield
        self.signals += signals

    def typical(self) -> list[Signal]:
        """The median signal of each kind over the steps."""
        return median_signals(self.signals)


def stored_in_fp16(runner: StepRunner, precision_map: PrecisionMap) -> Mapping[nn.Module, str]:
    """The modules whose weights this map stores in FP16, with their names."""
    names = runner.tracker.names
    fp32_modules = runner.fp32_modules(precision_map)
    if precision_map.mode != "inference":
        fp32_modules = with_tied_owners(fp32_modules, list(names))
    halves = ((module, name) for module, name in names.items() if module not in fp32_modules)
    return IdentityDict(halves if precision_map.half_weights else ())


def mode_for_weights(runner: StepRunner, mode: str) -> str:
    """The mode to scan in: `master` if trainable weights were loaded in FP16, which a stock scaler refuses."""
    is_fp16 = HALF.dtype == torch.float16 and torch.float16 in runner.trainable_in_half.values()
    return "master" if mode == "autocast" and is_fp16 else mode


def with_casts_first(casts: list[Signal], signals: list[Signal]) -> list[Signal]:
    """Put the bad casts before the other signals. If one makes a weight infinite, its symptoms are dropped."""
    infinite = any(signal.values["peak"] > HALF.largest for signal in casts)
    return casts + [signal for signal in signals if not (infinite and signal.kind in ("non-finite", "rounding"))]
