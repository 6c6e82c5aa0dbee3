"""What the command line asks to have run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Request:
    """A target and the options of the same names. `loading` holds those for loading a model and its data."""

    target: str = "model.py"
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    is_script: bool = False
    skip: int = 0
    allow_writes: tuple[str, ...] = ()
    steps: int = 8
    seed: int = 0
    device: str | None = None
    mode: str = "autocast"
    dtype: str = "fp16"
    loading: dict[str, Any] = field(default_factory=dict)
    until_fault: bool = False
    timeout: float | None = None
    # What torchrun or `accelerate launch` has said of how to run a script, as variables of the environment.
    launched_with: dict[str, str] = field(default_factory=dict)
    # In an inference script, the call from which the last scan saw NaN. A bare `tune` records from there too.
    late_call: int = 0
    # The file in which `scan --until-fault` stores the step that failed, and from which a bare `tune` takes it.
    fault_file: str | None = None
