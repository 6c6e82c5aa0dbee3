"""Solves a trace's equations for whole exponents that keep its values in range, with SciPy's `milp`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from scipy import optimize, sparse

from fp16doctor.export.trace import Cause, Exponent, Trace, combined, evaluated, of_weight
from fp16doctor.formats import FP16

# No weight needs to move further than FP16's whole range.
_MOST_OCTAVES = FP16.octaves
# A sum with an eps in it may change by this share unchecked. FP16's own rounding does as much.
_EPS_TOLERANCE = FP16.spacing / 2
# A tensor with no value above this has lost digits to underflow throughout, and is worth raising.
_TINY = 8 * FP16.smallest_normal

# For each exponent, the most that it should be.
Limits = dict[Exponent, int]


def limits(pairs: Iterable[tuple[Exponent, float]]) -> Limits:
    """The tightest upper limit for each exponent, rounded down to a whole number.

    Each is first divided by the common factor of its coefficients, so that the rounding excludes no solution.
    """
    found: Limits = {}
    for exponent, most in pairs:
        if exponent and math.isfinite(most):
            unit = math.gcd(*(round(4 * coefficient) for _, coefficient in exponent)) / 4 or 1.0
            reduced, whole = exponent if unit == 1 else combined((1 / unit, exponent)), math.floor(most / unit)
            found[reduced] = min(whole, found.get(reduced, whole))
    return found


def ceilings(trace: Trace, headroom: float) -> Iterator[tuple[Exponent, float]]:
    """Limits that keep each value `headroom` times below FP16's largest. A weight, which has no op, need only fit."""
    for (exponent, site), size in trace.values.items():
        if size.peak:
            yield exponent, math.log2(FP16.largest / size.peak / (headroom if site.op else 1))


def floors(trace: Trace) -> Iterator[tuple[Exponent, float]]:
    """Limits that keep typical values from becoming subnormal, or more so, and raise a tensor that is all tiny."""
    for (exponent, _), size in trace.values.items():
        room = math.log2(size.typical / FP16.smallest_normal)
        yield combined((-1, exponent)), room if size.peak < _TINY else max(room, 0.0)


def eps_limits(trace: Trace, unknowns: Mapping[float, int]) -> Iterator[tuple[Exponent, float]]:
    """Limits that keep the effect of each eps within `_EPS_TOLERANCE`.

    At exponent e, a sum whose eps has the share s changes by s * (2 ** -e - 1). `unknowns` gives the number of the
    unknown for each eps that can take a factor of its own.
    """
    for (exponent, _, eps), share in trace.epsilons.items():
        exponent = combined((1, exponent), (-1, of_weight(unknowns[eps]))) if eps in unknowns else exponent
        if share:
            yield combined((-1, exponent)), math.log2(1 + _EPS_TOLERANCE / share)
        if share > _EPS_TOLERANCE:
            yield exponent, -math.log2(1 - _EPS_TOLERANCE / share)


def are_met(wishes: Limits, solution: Sequence[int]) -> bool:
    return all(evaluated(exponent, solution) <= most for exponent, most in wishes.items())


def solve(count: int, equations: Iterable[Exponent], wishes: Sequence[Limits]) -> tuple[int, ...]:
    """Whole exponents for `count` unknowns that meet the equations and come closest to the `wishes`.

    The wishes are in order of priority: each is met as nearly as the earlier ones allow. Ties go to the smallest
    change. There is always a solution, since all zeros meet the equations.
    """
    equal, solution = _matrix(list(equations), count), (0,) * count
    kept: dict[Exponent, float] = {}
    for wish in wishes:
        if not are_met(wish, solution):
            solution = _best(equal, kept, wish)
        for exponent, most in wish.items():
            kept[exponent] = min(max(most, evaluated(exponent, solution)), kept.get(exponent, math.inf))
    return _best(equal, kept, {}) if any(solution) else solution


def _best(equal: sparse.csr_array, kept: dict[Exponent, float], wish: Limits) -> tuple[int, ...]:
    """Solve one integer program: meet `equal` and `kept`, and miss `wish` by as little as possible.

    With no wish, it minimises the change. The variables are each exponent's rise, each one's fall, and each limit's
    miss.
    """
    count, misses = equal.shape[1], len(wish)
    rows = sparse.vstack([equal, _matrix(list(kept), count), _matrix(list(wish), count)])
    slack = (
        sparse.eye(rows.shape[0], misses, k=misses - rows.shape[0]) if wish else sparse.csr_array((rows.shape[0], 0))
    )
    lowest = [0.0] * equal.shape[0] + [-np.inf] * (len(kept) + misses)
    highest = [0.0] * equal.shape[0] + [*kept.values(), *wish.values()]
    # A change costs a little even while misses are minimised, so that no needless one is made.
    # Of two equal changes the later weight's is taken, which leaves more values, such as a KV cache, as they were.
    changes = [1 / (4 * count)] * count if wish else np.linspace(1.01, 1, count).tolist()
    cost = changes * 2 + [1.0] * misses
    result = optimize.milp(
        cost,
        constraints=optimize.LinearConstraint(sparse.hstack([rows, -rows, -slack], "csc"), lowest, highest),
        integrality=[1] * (2 * count) + [0] * misses,
        bounds=optimize.Bounds(0, [_MOST_OCTAVES] * (2 * count) + [np.inf] * misses),
        options={"mip_rel_gap": 0},
    )
    if result.x is None:
        raise RuntimeError(f"The solver failed: {result.message}")
    return tuple(round(rise - fall) for rise, fall in zip(result.x[:count], result.x[count:], strict=False))


def pinning(count: int, equations: dict[Exponent, Cause], exponent: Exponent) -> list[Cause]:
    """The causes of a few equations that together force this exponent to be zero. Empty if none do."""
    if not equations:
        return []
    columns, wanted = _matrix(list(equations), count).T, _matrix([exponent], count).toarray()[0]
    result = optimize.linprog([1.0] * (2 * len(equations)), A_eq=sparse.hstack([columns, -columns]), b_eq=wanted)
    used = [] if result.x is None else result.x.reshape(2, -1).sum(0)
    return [cause for cause, amount in zip(equations.values(), used, strict=False) if amount > 1e-6]


def _matrix(exponents: Sequence[Exponent], count: int) -> sparse.csr_array:
    entries = [(row, *pair) for row, exponent in enumerate(exponents) for pair in sorted(exponent)]
    rows, columns, values = np.array(entries).reshape(-1, 3).T
    return sparse.csr_array((values, (rows.astype(np.int32), columns.astype(np.int32))), (len(exponents), count))
