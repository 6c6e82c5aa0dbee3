"""Finds what made a step non-finite, or made it raise."""

import dataclasses

import torch
from torch import Tensor, nn

from fp16doctor.errors import InputError, is_out_of_memory
from fp16doctor.execution.reference import StepSnapshot
from fp16doctor.execution.step_runner import StepRunner
from fp16doctor.recording.ops import has_values
from fp16doctor.recording.shadow import SINGULAR, ShadowFp32Mode
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Signal, Site
from fp16doctor.torch_support.trees import tensors_in

# Torch has no exception types for these, only its wording.
_CAUSES = {
    "constant": ("without overflow",),
    "refused": ("unsafe to autocast",),
    "no-kernel": ("not implemented for", "low precision", "powers of two", "half precision", "unsupported dtype"),
    "mixed-dtypes": ("same dtype", "same type", "same scalar type", "dtypes match", "should be the same",
                     "expected scalar type", "expected dtype", "mixed dtype"),
}  # fmt: skip
_FAILED_OPS = {"constant": "masked_fill", "refused": "binary_cross_entropy"}


def trace(
    runner: StepRunner,
    snapshot: StepSnapshot,
    precision_map: PrecisionMap | None,
    tracer: ShadowFp32Mode,
    scale: float | None = None,
) -> Tensor | None:
    """Run the step under the tracer, backward too if there is a scale. Gives the loss, unless the step raised."""
    try:
        with runner.running(snapshot.state, precision_map) as region:
            loss = runner.forward(snapshot.batch, region, tracer)
            if scale is not None:
                runner.backward(loss, scale, tracer)
            return loss
    except Exception as error:
        reraise_unless_the_steps(error)
        tracer.signals.append(raised(runner.tracker.site_of(error, tracer.last_op), error, tracer.phase))
        return None


def reraise_unless_the_steps(error: Exception) -> None:
    if isinstance(error, InputError) or is_out_of_memory(error):
        raise error


def raised(site: Site, error: BaseException, phase: str) -> Signal:
    text = " ".join(str(error).split())
    cause = next((name for name, phrases in _CAUSES.items() if any(each in text.lower() for each in phrases)), None)
    cause = cause or ("no-kernel" if "half" in text.lower() else "other")
    values = {"cause": cause, "exception": f"{type(error).__name__}: {text[:200]}"}
    return Signal("raises", site._replace(op=site.op or _FAILED_OPS.get(cause)), values, phase)


def fp16_tracer(
    runner: StepRunner, snapshot: StepSnapshot, precision_map: PrecisionMap, scale: float | None = None
) -> ShadowFp32Mode:
    """Trace the FP16 step, excusing whatever is non-finite in FP32 too and does no harm there."""
    excused = runner.non_finite_in_fp32
    tracer = ShadowFp32Mode(runner.tracker, repair=scale is None, excused=excused)
    trace(runner, snapshot, precision_map, tracer, scale)
    if any(signal.kind not in ("overflow", "raises", "flushed") or signal.related for signal in tracer.signals):
        baseline = ShadowFp32Mode(runner.tracker, excused=excused)
        trace(runner, snapshot, None, baseline, scale)
        if baseline.signals:
            excused.update(signal.site for signal in baseline.signals)
            tracer = ShadowFp32Mode(runner.tracker, repair=scale is None, excused=excused)
            trace(runner, snapshot, precision_map, tracer, scale)
    return tracer


def forward_faults(tracer: ShadowFp32Mode) -> list[Signal]:
    signals = [signal for signal in tracer.signals if signal.phase == "forward"]
    # After an earlier fault, an exception may only be the model's own check for NaN, or the repair's doing.
    sure = ("constant", "refused")
    return [each for at, each in enumerate(signals) if each.kind != "raises" or not at or each.values["cause"] in sure]


def backward_fault(tracer: ShadowFp32Mode) -> Signal:
    births = (each for each in tracer.signals if each.phase == "backward" and each.kind != "flushed")
    first = next(births, Signal("non-finite", phase="backward"))
    if first.kind == "raises":
        return first
    # A widened op's gradient overflows in the cast on its own line.
    guards = (guard for site, guard in tracer.lost_guards.items() if site[1:] == first.site[1:])
    if (guard := next(guards, None)) is not None:
        effect = {"effect": f"the gradient of the {str(first.site.op).strip('_')} after it is infinite"}
        return Signal(guard.kind, guard.site, guard.values | effect, "backward", related=(first.site,))
    return dataclasses.replace(first, kind="non-finite", values={})


def steep_op(tracer: ShadowFp32Mode) -> Signal | None:
    """The first overflow of a backward pass, if it is on a line that divides or takes a root or a norm."""
    fault = backward_fault(tracer)
    steep = (site for site in tracer.node_sites.values() if site.op in SINGULAR and site[1:] == fault.site[1:])
    site = fault.site if fault.site.op in SINGULAR else next(steep, None)
    return dataclasses.replace(fault, site=site) if site is not None and fault.kind == "non-finite" else None


def fp32_fault(runner: StepRunner, snapshot: StepSnapshot) -> Signal:
    tracer = ShadowFp32Mode(runner.tracker)
    loss = trace(runner, snapshot, None, tracer, 1.0)
    origin = tracer.origin_of(loss) if loss is not None else None
    if origin is None or origin.kind == "bad-values":
        where = origin.site if origin else Site()
        for name, weight in runner.model.named_parameters():
            if not weight.isfinite().all():
                site = where._replace(module=name.rpartition(".")[0])
                return Signal("bad-values", site, {"holder": f"The weight {name}"})
        in_data = [each for each in tensors_in(snapshot.batch) if has_values(each) and not each.isfinite().all()]
        if any(origin is not None or each.isnan().any() or not tracer.signals for each in in_data):
            return Signal("bad-values", where, {"holder": f"Batch {snapshot.step}"})
    # A NaN that the loss never sees can still reach the gradients.
    first = origin or next(iter(tracer.signals), Signal(""))
    return Signal("fp32-fault", first.site, phase=first.phase)


def poisoned_buffers(names: dict[nn.Module, str]) -> list[Signal]:
    """Right after an FP16 forward pass."""
    statistics = (
        (name, key, buffer)
        for module, name in names.items()
        if getattr(module, "track_running_stats", False)
        for key, buffer in module.named_buffers(recurse=False)
    )
    return [
        Signal("poisoned", Site("batch_norm", name), {"buffer": key})
        for name, key, buffer in statistics
        if not torch.isfinite(buffer).all()
    ][:1]
