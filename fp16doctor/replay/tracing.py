"""Runs a step under the thorough recorder, to find what made it non-finite or made it raise."""

from fp16doctor.analysis.exceptions import raised
from fp16doctor.analysis.non_finite import NonFiniteCauses
from fp16doctor.errors import reraise_if_not_numerical
from fp16doctor.recording.shadow import ShadowFp32Mode
from fp16doctor.records.facts import TensorId
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Signal, Site
from fp16doctor.replay.step import StepSnapshot
from fp16doctor.replay.step_runner import StepRunner
from fp16doctor.torch_support.tensors import has_values
from fp16doctor.torch_support.trees import tensors_in


def trace(
    runner: StepRunner,
    snapshot: StepSnapshot,
    precision_map: PrecisionMap | None,
    scale: float | None,
    causes: NonFiniteCauses,
    mode: ShadowFp32Mode | None = None,
) -> TensorId | None:
    """Let `causes` observe the step, backward too if there is a scale. Gives the loss, unless the step raised."""
    mode = mode or ShadowFp32Mode(runner.tracker, causes)
    try:
        with runner.step(snapshot, precision_map, mode) as step:
            with mode.calls:
                loss = step.forward()
            if scale is not None:
                step.backward(loss, scale)
            return mode.provenance.id_of(loss)
    except Exception as error:
        reraise_if_not_numerical(error)
        causes.signals.append(raised(runner.tracker.site_of(error, mode.raising_op), error, mode.phase))
        return None


def fp16_causes(
    runner: StepRunner, snapshot: StepSnapshot, precision_map: PrecisionMap, scale: float | None = None
) -> NonFiniteCauses:
    """Trace the FP16 step, excusing whatever is non-finite in FP32 too and does no harm there."""
    excused = runner.non_finite_in_fp32

    def traced(measures_rounding: bool) -> NonFiniteCauses:
        causes = NonFiniteCauses(repair=scale is None, excused=excused)
        mode = ShadowFp32Mode(runner.tracker, causes)
        mode.measures_rounding = measures_rounding
        trace(runner, snapshot, precision_map, scale, causes, mode)
        return causes

    # Most faults are overflows of the forward pass, which a trace without roundings places at a third of the cost.
    causes = traced(scale is not None)
    if not _are_plain(causes.signals) and runner.half_op_in_fp32 is None:
        in_fp32 = NonFiniteCauses(excused=excused)
        trace(runner, snapshot, None, scale, in_fp32)
        if in_fp32.signals:
            excused.update(signal.site for signal in in_fp32.signals)
            causes = traced(scale is not None)
    return causes if scale is not None or _are_plain(causes.signals) else traced(True)


def _are_plain(signals: list[Signal]) -> bool:
    """Whether these are all plain overflows or flushes, which need no search for a rounding behind them."""
    return all(one.kind in ("overflow", "raises", "flushed") and not one.related for one in signals)


def fp32_fault(runner: StepRunner, snapshot: StepSnapshot) -> Signal:
    """The signal that says why a step is non-finite in FP32: a bad weight, bad data or an op."""
    causes = NonFiniteCauses()
    origin = causes.origin_of(trace(runner, snapshot, None, 1.0, causes))
    if origin is None or origin.kind == "bad-values":
        where = origin.site if origin else Site()
        for name, weight in runner.model.named_parameters():
            if not weight.isfinite().all():
                return Signal("bad-values", where._replace(module=name.rpartition(".")[0]), {"weight": name})
        in_data = [one for one in tensors_in(snapshot.batch) if has_values(one) and not one.isfinite().all()]
        if any(origin is not None or tensor.isnan().any() or not causes.signals for tensor in in_data):
            return Signal("bad-values", where, {"batch": snapshot.step})
    # A NaN that the loss never sees can still reach the gradients.
    first = origin or next(iter(causes.signals), Signal(""))
    return Signal("fp32-fault", first.site, phase=first.phase)
