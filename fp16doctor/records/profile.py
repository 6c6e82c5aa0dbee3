"""What a run measured, before any rule has judged it."""

import dataclasses
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.ranges import Range
from fp16doctor.records.scaling import ScaleWindow


class Site(NamedTuple):
    """Where an op ran in the user's code. `module` is "" for the root module, and None outside any module."""

    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None

    @property
    def whole_line(self) -> "Site":
        """This site without its op, as a key for everything on the line."""
        return self._replace(op=None)

    def __str__(self) -> str:
        owner = "the loss code" if self.module is None else f"module {self.module or '(root)'}"
        return (f"{self.op} in " if self.op else "") + owner + (f" ({self.file}:{self.line})" if self.file else "")


@dataclass(frozen=True)
class Signal:
    """One cause or measurement at one site, for the rules to judge. signals.py lists the kinds and their values."""

    kind: str
    site: Site = field(default_factory=Site)
    values: dict[str, Any] = field(default_factory=dict)
    phase: str = "forward"
    step: int = 0
    # Other places that had a part in it, such as the sigmoid before a log.
    related: tuple[Site, ...] = ()


@dataclass(frozen=True)
class ModuleProfile:
    """One module's ranges in FP32, and how far its gradients are off in FP16."""

    name: str
    type: str
    # What the map asks for, and whether the module then returned FP16.
    precision: str = "fp16"
    returns_fp16: bool = False
    activation: Range = field(default_factory=Range)
    gradient: Range = field(default_factory=Range)
    weight_gradient: Range = field(default_factory=Range)
    # The relative error of its parameters' gradients against FP32, and the error that rounding alone gives.
    error: float | None = None
    floor: float | None = None


def layers_to_show(modules: Sequence[ModuleProfile], named: Container[str | None]) -> list[ModuleProfile]:
    """The modules that get a row in a report: the leaves other than dropout, and any in `named`.

    Containers and dropout only repeat another layer's values.
    """
    parents = {module.name.rpartition(".")[0] for module in modules if module.name}
    # Findings about the whole model name the root, which does not make it a layer.
    return [
        one for one in modules if (one.name and one.name in named) or not (one.name in parents or "Dropout" in one.type)
    ]


@dataclass(frozen=True)
class Run:
    """How a run was made: its command, target, device and options."""

    command: str
    source: str
    steps: int
    seed: int | None
    device: str
    numerics: str
    mode: str
    seconds: float
    versions: dict[str, str]
    # Notes for the user on what was assumed, and on what could not be checked.
    caveats: tuple[str, ...] = ()
    # If the source is a script: its path and arguments, quoted for a shell.
    script: str | None = None
    # The 16-bit format that was judged.
    dtype: str = "fp16"
    # Whether the script has no FP16 autocast of its own, and was judged under the one that `run --amp` adds.
    needs_amp: bool = False
    # The step at which `--until-fault` met its fault, or in inference, the call from which NaN was seen.
    late_step: int | None = None
    # The file that `--map` named.
    map_file: str | None = None
    # How many processes the script ran as, and the launcher's command if one started them, such as "torchrun ...".
    ranks: int = 1
    launcher: str | None = None
    # The options that the user gave, each with its value quoted for a shell, such as "--steps 24".
    options: tuple[str, ...] = ()
    # After an inference scan that is broken or at risk: whether `export`'s weights passed on the batches at fault.
    can_export: bool | None = None


@dataclass(frozen=True)
class Generation:
    """How a generator's next token compares with FP32's, given FP32's own tokens so far and a KV cache."""

    tokens: int
    agreement: float
    # The mean KL divergence from FP32's distribution, in nats. Infinite if any logit was not finite.
    kl_divergence: float


@dataclass(frozen=True)
class Profile:
    """All that a scan or a watch measured. `diagnose` turns it into a Report."""

    run: Run
    signals: tuple[Signal, ...]
    modules: tuple[ModuleProfile, ...]
    window: ScaleWindow | None = None
    # The whole gradient's relative error against FP32.
    gradient_error: float | None = None
    map: PrecisionMap | None = None
    # How much moving each weight by one FP16 step changes that gradient. Measured only when an error is high.
    noise_floor: float | None = None
    # In inference mode, the largest relative error of an output.
    output_error: float | None = None
    generation: Generation | None = None
    starting_scale: float | None = None

    def with_caveats(self, *caveats: str) -> "Profile":
        """A copy whose run has `caveats` in place of its own."""
        return dataclasses.replace(self, run=dataclasses.replace(self.run, caveats=caveats))
