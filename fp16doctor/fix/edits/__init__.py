"""The edits that a rule may name. Each is a function from a Fault to the Candidates that are worth a scan."""

from collections.abc import Callable, Iterator

from fp16doctor.fix.edits import formulas, loop, narrowing, scaler, widening
from fp16doctor.fix.edits.candidate import Candidate, Fault

# `records.fixing.EDITS` says what each one does.
BY_NAME: dict[str, Callable[[Fault], Iterator[Candidate]]] = {
    "widen": widening.widen,
    "narrow": narrowing.narrow,
    "fp32-weights": widening.fp32_weights,
    "scale-first": formulas.scale_first,
    "raise-eps": formulas.raise_eps,
    "finfo-mask": formulas.finfo_mask,
    "use-logits": formulas.use_logits,
    "scale-gradient": formulas.scale_gradient,
    "add-scaler": scaler.add_scaler,
    "one-scaler": scaler.one_scaler,
    "larger-scale": scaler.larger_scale,
    "scale-loss": loop.scale_loss,
    "unscale-first": loop.unscale_first,
    "scaler-step": loop.scaler_step,
    "update-scaler": loop.update_scaler,
    "hold-schedule": loop.hold_schedule,
    "fresh-casts": loop.fresh_casts,
    "no-nan-check": loop.no_nan_check,
}
