"""What a traced call says about the exponents of a model's weights.

Weight number i is multiplied by 2 ** x[i]. Every other tensor is then multiplied by a power of two too, whose exponent
is a sum of multiples of those unknowns.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fp16doctor.records.profile import Site

# A linear combination of the unknowns, as pairs of a weight's number and its coefficient.
Exponent = frozenset[tuple[int, float]]
# The exponent of a tensor which no weight's factor changes, such as an input.
ZERO: Exponent = frozenset()


def of_weight(number: int) -> Exponent:
    """The exponent of the weight with this number."""
    return frozenset({(number, 1.0)})


def combined(*terms: tuple[float, Exponent]) -> Exponent:
    """The sum of these exponents, each times its multiplier."""
    total = defaultdict[int, float](float)
    for multiplier, exponent in terms:
        for number, coefficient in exponent:
            total[number] += multiplier * coefficient
    return frozenset(pair for pair in total.items() if pair[1])


def evaluated(exponent: Exponent, solution: Sequence[int]) -> float:
    """An exponent's value, given the value of each unknown."""
    return sum(coefficient * solution[number] for number, coefficient in exponent)


class Cause(NamedTuple):
    """Why an equation must hold. `words` follow "since" in the report, and `time` is the op's position in the call."""

    site: Site
    words: str
    time: int = 0
    # False if it only ties two exponents to each other.
    is_pin: bool = True


class Magnitude(NamedTuple):
    """The sizes in a tensor: its largest positive and negative ones, and the median of those that are not zero."""

    above: float
    below: float
    typical: float
    time: int = 0

    @property
    def peak(self) -> float:
        return max(self.above, self.below)


class Guard(NamedTuple):
    """An eps, where it is added, and the exponent of the value that it is added to."""

    exponent: Exponent
    site: Site
    eps: float


@dataclass
class Trace:
    """The equations and measurements of one call or of several."""

    # Each of these exponents must be zero.
    equations: dict[Exponent, Cause] = field(default_factory=dict)
    # The values that the model holds in FP16 once it is halved.
    values: dict[tuple[Exponent, Site], Magnitude] = field(default_factory=dict)
    # For each sum with an eps in it, the eps's share. No weight's factor reaches the eps, so shrinking raises that.
    epsilons: dict[Guard, float] = field(default_factory=dict)
    # Each weight that was read, with the constant that was first added to it: 1 for a gain in `1 + w`, and mostly 0.
    reads: set[tuple[int, float]] = field(default_factory=set)
    # For each module that ran, the exponents of all tensors that its own code received, made or passed on.
    in_hand: dict[str, set[Exponent]] = field(default_factory=lambda: defaultdict(set))
    # Ops whose result goes into a tanh or a sigmoid, where an infinity does no harm.
    squashed: set[Site] = field(default_factory=set)

    def require_zero(self, exponent: Exponent | None, cause: Cause) -> None:
        if exponent:
            self.equations.setdefault(exponent, cause)

    def add_value(self, key: tuple[Exponent, Site], new: Magnitude) -> None:
        """Merge a measurement into those of the same exponent and site, keeping the extremes."""
        old = self.values.get(key, new)
        sizes = max(old.above, new.above), max(old.below, new.below), min(old.typical, new.typical)
        self.values[key] = Magnitude(*sizes, old.time)

    def add_epsilon(self, key: Guard, share: float) -> None:
        self.epsilons[key] = max(share, self.epsilons.get(key, 0.0))


def joined(traces: Iterable[Trace]) -> Trace:
    """One trace with the equations and measurements of all these."""
    whole = Trace()
    for trace in traces:
        whole.equations = trace.equations | whole.equations
        whole.reads |= trace.reads
        whole.squashed |= trace.squashed
        for key, magnitude in trace.values.items():
            whole.add_value(key, magnitude)
        for guard, share in trace.epsilons.items():
            whole.add_epsilon(guard, share)
        for module, exponents in trace.in_hand.items():
            whole.in_hand[module] |= exponents
    return whole
