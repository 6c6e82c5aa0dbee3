"""What `fix` learns by running a program: what its probes see in FP16, and its results in FP32."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Kind(enum.Enum):
    """What an expression's value is."""

    HALF = "a 16-bit tensor"
    FLOAT = "a wider floating-point tensor"
    TENSOR = "any other tensor"
    NUMBER = "a Python number"
    DTYPE = "a torch.dtype"
    LAYER = "one of torch's own modules, with no children"
    MODULE = "any other module"
    FUNCTION = "a Python function from outside torch"
    OPTIMIZER = "an optimizer"
    SCALER = "a GradScaler"
    OTHER = "anything else"


class Line(NamedTuple):
    """A line of a file, counted from 1."""

    file: str
    number: int


@dataclass
class Seen:
    """What a probe observed of one expression, over all the times that it ran."""

    kinds: set[Kind] = field(default_factory=set)
    # The ATen ops that it ran itself, without those of its operands.
    ops: set[str] = field(default_factory=set)
    under_autocast: bool = False
    # The lines that its function was called from, innermost first.
    callers: tuple[Line, ...] = ()
    # The remaining fields describe the expression's latest value.
    type_name: str = ""
    number: float | None = None
    is_zero_dim: bool = False
    # For a module: the names of its own parameters, and whether it has no children.
    weights: tuple[str, ...] = ()
    is_leaf: bool = False
    # A module with a 16-bit parameter at any depth, or a trainable 16-bit leaf tensor.
    has_half_weights: bool = False


class Product(NamedTuple):
    """A line on which a forward pass computed a matrix product, and whether one of torch's layers did it."""

    line: Line
    is_in_a_layer: bool
    is_half: bool


@dataclass
class Observation:
    """What the probes observed in one FP16 run: each expression by its probe's number, and the matrix products."""

    values: dict[int, Seen] = field(default_factory=dict)
    products: set[Product] = field(default_factory=set)


@dataclass(frozen=True)
class Fp32Results:
    """Samples of a few FP32 steps, as NumPy arrays by name. A step's gradients are in one array."""

    arrays: dict[str, Any]
