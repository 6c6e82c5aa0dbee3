"""What `recording` measures and `analysis` reads. A fact holds numbers, and no tensor or judgement."""

import enum
import math
from typing import NamedTuple, Protocol

from fp16doctor.records.profile import Site


class TensorId:
    """Stands for the values that one op wrote. It lives as long as their storage, so it suits a weak key."""

    __slots__ = ("__weakref__",)


class Operand(NamedTuple):
    """A floating-point tensor that an op read."""

    # None if no recorded op wrote it, as for a weight or the batch.
    source: TensorId | None
    is_half: bool
    is_parameter: bool
    shape: tuple[int, ...]


class Extremes(NamedTuple):
    """A tensor's smallest and largest value. Both are NaN if it holds one."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def are_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


class NonFiniteInput(NamedTuple):
    """An operand that already held NaN or infinity."""

    was_recorded: bool
    has_nan: bool
    has_minus_inf: bool


class NonFiniteResult(NamedTuple):
    """The circumstances of a result that holds NaN or infinity."""

    inputs: tuple[NonFiniteInput, ...]
    # The op was given an infinite or NaN constant, as `masked_fill(mask, -inf)` is.
    from_constant: bool
    # Of the same op's result in FP32, and of just those of its values that are finite there and not in FP16.
    fp32: Extremes | None = None
    overflowed: Extremes | None = None


class Rounding(NamedTuple):
    """How a finite FP16 result of the forward pass differs from the same op's in FP32."""

    # Of the values that are not zero in FP32, the share that is zero in FP16, and the largest of those.
    flushed_share: float
    flushed_peak: float
    became_one: bool
    # For a clamp or a shift: its constant arguments, and those whose FP16 value is in the result.
    constants: tuple[float, ...] = ()
    constants_in_result: tuple[float, ...] = ()
    # For a shift: whether the result holds a zero, and whether any value came out as it went in.
    has_zero: bool = False
    has_unchanged: bool = False
    # For a scattered sum: the relative error of the totals.
    sum_error: float = 0.0


class GradientRounding(NamedTuple):
    """How a finite FP16 result of the backward pass differs from the same op's in FP32."""

    error: float
    fp32_peak: float


class OpFact(NamedTuple):
    """One op's floating-point result. PeakRecorder gives the fields that have no default, ShadowFp32Mode all."""

    # In the backward pass, this is the forward op whose gradient is being computed.
    site: Site
    phase: str
    inputs: tuple[Operand, ...]
    output: TensorId
    is_half: bool
    extremes: Extremes
    # The op that really ran, and the number of the autograd node that was made for it.
    op: str = ""
    node: int = -1
    non_finite: NonFiniteResult | None = None
    rounding: Rounding | None = None
    gradient_rounding: GradientRounding | None = None
    # It comes from the user's own `.half()` or `.to()`, and not from autocast.
    is_users_cast: bool = False
    # It narrows a 0-dim tensor to the dtype of what that multiplies or divides.
    is_zero_dim_cast: bool = False
    # Whether its line runs in an enabled autocast block, if that is known.
    under_autocast: bool | None = None
    # It belongs to a backward pass that the forward pass runs itself, as for a gradient penalty.
    is_inner_gradient: bool = False
    # For a non-finite result that is written into an existing FP16 tensor: what a message calls that tensor.
    store: str | None = None
    # For an op whose slope is infinite at zero: whether it was given one.
    reads_zero: bool = False
    # For attention, when asked for: the largest logit that any row's softmax turns on.
    attention_logit: float | None = None


class Repair(enum.Enum):
    """How to go on from a non-finite result, so that one run can show the faults after it too."""

    USE_FP32 = enum.auto()
    USE_ZEROS = enum.auto()


class OpObserver(Protocol):
    """Reads facts as the ops run. If it asks for a repair, it is then shown the repaired result."""

    def observe(self, fact: OpFact) -> Repair | None: ...


class OpKey(NamedTuple):
    """Finds an op again in another run of the step. The shapes that it reads tell it from others on its line."""

    site: Site
    shapes: tuple[tuple[int, ...], ...]


OUTPUT = -1
# Stands for the running totals inside a scattered sum, which are rounded after every term.
TOTALS = -2


class RoundedTensor(NamedTuple):
    """A tensor that the FP16 run holds in FP16: the op's input at `position`, its OUTPUT or its TOTALS."""

    op: OpKey
    position: int


class GradientEdge(NamedTuple):
    """A gradient that one autograd node passed to the next. Nodes go by their sequence numbers."""

    node: int
    # A node's number, or else the `id` of the parameter that it goes to.
    target: int
    # The largest magnitude that the node was given, and the largest in this gradient.
    incoming_peak: float
    peak: float
    is_half: bool


class FirstNonFinite(NamedTuple):
    """The autograd node at which a backward pass first gave NaN or infinity."""

    node: int
    # Whether it does so at the scaler's `min_scale` too.
    at_any_scale: bool


class SquaredNorms(NamedTuple):
    """Of one tensor in a run under test (`result`), in the FP32 run (`reference`), and of their difference."""

    error: float
    reference: float
    result: float


class OutputNorms(NamedTuple):
    """How one output compares with FP32's: as it is, and with each channel's mean taken away in both runs."""

    whole: SquaredNorms
    centred: SquaredNorms
    values: int


class BufferName(NamedTuple):
    """The buffer `key` of the module with this name."""

    module: str
    key: str
    is_norm_statistic: bool


class BackwardEvent(NamedTuple):
    """A piece of the user's code that ran in a backward pass: the largest magnitude in each tensor read and made."""

    site: Site
    given: tuple[float, ...]
    made: tuple[float, ...]


def output_name(module: str, index: int) -> str:
    """Outputs are compared beside parameters, each named as if it were one of its module's."""
    return f"{module}.(output {index})".removeprefix(".")


# The value of a training step's loss, which is compared as one more output.
LOSS_VALUE = "(output loss)"


def is_output(name: str) -> bool:
    return name.rpartition(".")[2].startswith("(output ")


class ChangedChoice(NamedTuple):
    """How one discrete op, such as a top-k or a comparison, chose otherwise than in FP32."""

    site: Site
    # How many choices it made, how many of them changed, and of those how many between scores that are now equal.
    total: int
    changed: int
    tied: int = 0
    # For a selection: how many rows each chose among how many candidates, and the relative error of the chosen scores.
    rows: int = 0
    candidates: int = 0
    score_error: float = 0.0
    # It drew at random, or chose inside code that we cannot see into.
    is_opaque: bool = False
