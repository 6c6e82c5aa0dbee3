"""What the command line asks to have run."""

import shlex
from dataclasses import dataclass, field
from typing import Any

# The largest count of steps or examples that the commands and the Python API accept. It is far above any real run, so
# a larger one is a typing mistake, and the run would never end.
MAX_COUNT = 1_000_000
# The fields that `Request.options` turns back into flags.
_TYPED = ("steps", "skip", "until_fault", "timeout", "seed", "device", "mode", "dtype", "allow_writes")


@dataclass(frozen=True)
class Request:
    """The target to run, and the command-line options under their own names.

    `loading` holds the options for loading a model and its data.
    """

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
    # The environment variables with which torchrun or `accelerate launch` has set up the run.
    launched_with: dict[str, str] = field(default_factory=dict)
    # In an inference script, the call from which the last scan saw NaN. A bare `tune` records from there too.
    late_call: int = 0
    # The file in which `scan --until-fault` stores the step that failed, and from which a bare `tune` takes it.
    fault_file: str | None = None

    def options(self) -> tuple[str, ...]:
        """The options that differ from their defaults, as they would be typed for `scan`."""
        default = Request()
        own = {name: getattr(self, name) for name in _TYPED if getattr(self, name) != getattr(default, name)}
        own |= {"script": True} if self.is_script else {}
        # `steps` among the loading options only says how far to read ahead.
        given = {name: value for name, value in self.loading.items() if value is not None and name != "steps"} | own
        values = (
            (name, one) for name, value in given.items() for one in (value if isinstance(value, tuple) else [value])
        )
        flags = ((f"--{name.replace('_', '-')}", one) for name, one in values if one != self.fault_file)
        return tuple(flag if one is True else f"{flag} {shlex.quote(str(one))}" for flag, one in flags)
