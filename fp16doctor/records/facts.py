"""Facts: single measurements, which `recording` makes and `analysis` reads. They hold no tensor and no judgement."""

import enum
import math
from typing import NamedTuple, Protocol

from fp16doctor.records.profile import Site


class TensorId:
    """Identifies the values that one op wrote. It lives as long as their storage, so it can be a weak key."""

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
    """What is known of an op whose result holds NaN or infinity."""

    inputs: tuple[NonFiniteInput, ...]
    # The op was given an infinite or NaN constant, as `masked_fill(mask, -inf)` is.
    from_constant: bool
    # The extremes of the same op's result in FP32: of all values, and of those that are non-finite only in FP16.
    fp32: Extremes | None = None
    overflowed: Extremes | None = None


class Rounding(NamedTuple):
    """How a finite FP16 result of the forward pass differs from the same op's in FP32."""

    # Of the values that are not zero in FP32, the share that is zero in FP16, and the largest of those.
    flushed_share: float
    flushed_peak: float
    became_one: bool
    # For a clamp, an add or a subtract: its constant arguments, and those whose FP16 value is in the result.
    constants: tuple[float, ...] = ()
    constants_in_result: tuple[float, ...] = ()
    # For an add or a subtract: whether the result holds a zero, and whether any value came out unchanged.
    has_zero: bool = False
    has_unchanged: bool = False
    # For a scattered sum: the relative error of the totals.
    sum_error: float = 0.0


class GradientRounding(NamedTuple):
    """How a finite FP16 result of the backward pass differs from the same op's in FP32."""

    error: float
    fp32_peak: float


class OpFact(NamedTuple):
    """One op's floating-point result. PeakRecorder fills the required fields, and ShadowFp32Mode all of them."""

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
    # The op comes from the user's own `.half()` or `.to()`, and not from autocast.
    is_users_cast: bool = False
    # The op casts a 0-dim tensor down to the dtype of the tensor that it multiplies or divides.
    is_zero_dim_cast: bool = False
    # Whether its line runs in an enabled autocast block, if that is known.
    under_autocast: bool | None = None
    # The op belongs to a backward pass inside the forward pass, as for a gradient penalty.
    is_inner_gradient: bool = False
    # For a non-finite result that is written into an existing FP16 tensor: what a message calls that tensor.
    store: str | None = None
    # For an op whose slope is infinite at zero: whether it was given one.
    reads_zero: bool = False
    # For attention, if the recorder measures it: the largest logit that decides any row's softmax.
    attention_logit: float | None = None


class Repair(enum.Enum):
    """What to put in place of a non-finite result, so that one run can show later faults too."""

    USE_FP32 = enum.auto()
    USE_ZEROS = enum.auto()


class OpObserver(Protocol):
    """Receives a fact for each op as it runs. If it returns a Repair, it next receives the repaired result's fact."""

    def observe(self, fact: OpFact) -> Repair | None: ...


class OpKey(NamedTuple):
    """Identifies an op across runs of one step. The input shapes tell it from other ops on its line."""

    site: Site
    shapes: tuple[tuple[int, ...], ...]


# The position of an op's result in a RoundedTensor.
OUTPUT = -1
# Stands for the running totals inside a scattered sum, which are rounded after every term.
TOTALS = -2


class RoundedTensor(NamedTuple):
    """A tensor that the FP16 run holds in FP16. `position` is the index of one of the op's inputs, OUTPUT or TOTALS."""

    op: OpKey
    position: int


class GradientEdge(NamedTuple):
    """A gradient that one autograd node passed to the next. Nodes are identified by their sequence numbers."""

    node: int
    # The receiving node's number, or the `id` of the receiving parameter.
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
    """The squared norms of one tensor: in the run under test (`result`), in FP32, and of their difference."""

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
    """A piece of the user's code that ran in a backward pass, with the peak of each tensor that it read and made."""

    site: Site
    given: tuple[float, ...]
    made: tuple[float, ...]


def output_name(module: str, index: int) -> str:
    """The name under which a module's output is compared with FP32's, as if it were a parameter of that module."""
    return f"{module}.(output {index})".removeprefix(".")


# The value of a training step's loss, which is compared as one more output.
LOSS_VALUE = "(output loss)"


def is_output(name: str) -> bool:
    """Whether a compared name is that of an output or the loss, and not of a parameter."""
    return name.rpartition(".")[2].startswith("(output ")


class ChangedChoice(NamedTuple):
    """How the result of one discrete op, such as a top-k or a comparison, differs from FP32's."""

    site: Site
    # How many choices the op made, how many changed, and how many of those were between scores that tie in FP16.
    total: int
    changed: int
    tied: int = 0
    # For a selection: how many rows each chose among how many candidates, and the relative error of the chosen scores.
    rows: int = 0
    candidates: int = 0
    score_error: float = 0.0
    # The op sampled at random, or chose inside code that no recorder sees.
    is_opaque: bool = False
