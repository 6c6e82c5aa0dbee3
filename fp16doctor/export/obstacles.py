"""Explains why a plan has failed its proof, as an Obstacle for the report."""

import math

from fp16doctor.export import solver
from fp16doctor.export.planning import Plan
from fp16doctor.export.trace import Cause, Exponent, evaluated
from fp16doctor.formats import FP16
from fp16doctor.records.export import Obstacle
from fp16doctor.records.profile import Site
from fp16doctor.records.quantities import number, percent


def overflow(plan: Plan) -> Obstacle | None:
    """The first value that still overflows under the fold, and what keeps it from shrinking. None if all fit."""
    beyond = [(size.time or math.inf, exponent, site, size) for exponent, site, size, peak in plan.peaks()
              if peak > FP16.largest]  # fmt: skip
    if not beyond:
        return None
    _, exponent, site, size = min(beyond, key=lambda one: one[0])
    reaches = _reaching(site, size.peak)
    if not exponent:
        return Obstacle(f"{reaches} It cannot shrink, since no weight's factor reaches it.", site)
    if (pin := _pin_of(plan, exponent, size.time)) is None:
        return Obstacle(f"{reaches} It can shrink only if another value grows beyond FP16.", site)
    return Obstacle(f"{reaches} It cannot shrink, since {pin.words}.", site, pin.site)


def changed_function(plan: Plan, error: float) -> Obstacle:
    """Explain a fold that changes the outputs in FP32, naming the eps that is most to blame if there is one."""
    if not any((fold := plan.fold).exponents):
        cause = "The model does not repeat itself, or its adapters do not merge exactly."
        return Obstacle(f"Even with no factor, a second run in FP32 changes the outputs {_by(error)}. {cause}")
    changes = [
        (share * abs(2.0 ** -evaluated(exponent, fold.exponents) * fold.epsilons.get(eps, eps) / eps - 1), site)
        for (exponent, site, eps), share in plan.trace.epsilons.items()
    ]
    change, pin = max(changes, key=lambda one: one[0], default=(0.0, None))
    _, site, size, _ = max(plan.peaks(), key=lambda one: (one[3] < one[2].peak, one[2].peak))
    why = (
        "since the eps in this op does not shrink with it" if change > FP16.spacing else "for a reason that no op shows"
    )
    reason = f"{_reaching(site, size.peak)} Shrinking it changes the outputs {_by(error)} in FP32, {why}."
    return Obstacle(reason, site, pin if change > FP16.spacing else None)


def in_half(plan: Plan, error: float, exception: str | None) -> Obstacle:
    """Explain a fold that is right in FP32, and gives wrong outputs or raises in FP16."""
    if (found := overflow(plan)) is not None:
        return found
    result = exception or ("the outputs are not finite" if error == math.inf else f"the outputs change {_by(error)}")
    return Obstacle(f"With every value in range, after .half() {result.rstrip('.')}. No factor on a weight cures that.")


def _pin_of(plan: Plan, exponent: Exponent, time: int) -> Cause | None:
    """The cause to report for an exponent that the equations force to zero. None if they do not.

    It prefers an op that fixes a size outright to one that ties two sizes together, and then the first op after `time`.
    """
    causes = solver.pinning(len(plan.fold.weights), plan.trace.equations, exponent)
    return min(causes, key=lambda one: (not one.is_pin, one.time < time, abs(one.time - time)), default=None)


def _reaching(site: Site, peak: float) -> str:
    return f"A {'value' if site.op else 'weight'} reaches {number(peak)}; FP16 ends at {number(FP16.largest)}."


def _by(error: float) -> str:
    return f"by {percent(error)}" if math.isfinite(error) else "wholly"
