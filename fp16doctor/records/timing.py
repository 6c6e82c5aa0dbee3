"""What `bench` measured."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from fp16doctor.records.files import plain
from fp16doctor.records.profile import Run

SCHEMA = 1
BENCH_MODES = ("fp32", "tf32", "bf16", "autocast", "map", "master", "memory-efficient")
FP16_MODES = BENCH_MODES[3:]


@dataclass(frozen=True)
class Timing:
    """One mode's step time and memory at one batch size."""

    mode: str
    batch_size: int
    # The median step time, and its interquartile range. None unless "ok"; the range also needs two timings.
    step_ms: float | None = None
    spread_ms: float | None = None
    peak_bytes: int | None = None
    repeats: int = 0
    # "ok", "out-of-memory", "out-of-time", "unsupported" or "failed".
    status: str = "ok"
    # Whether the loss stayed finite. A mode that is fast and NaN is no use.
    finite: bool = True
    detail: str | None = None

    @property
    def samples_per_second(self) -> float | None:
        return 1000 * self.batch_size / self.step_ms if self.step_ms else None


@dataclass(frozen=True)
class Misalignment:
    """A layer whose size keeps it off the tensor cores, and the size that would not."""

    module: str
    dimension: str
    size: int
    pad_to: int


@dataclass(frozen=True)
class Facts:
    """What was measured of the device and the model, besides the steps."""

    device_name: str
    # The time of a large FP16 or bfloat16 matrix product, divided by FP32's.
    matmul_ratio: float | None = None
    bf16_matmul_ratio: float | None = None
    # As text for the user: why FP16 is slow here, what it computes wrongly, and problems with torch's build.
    no_fast_fp16: str | None = None
    wrong_answers: tuple[str, ...] = ()
    build_problems: tuple[str, ...] = ()
    misaligned: tuple[Misalignment, ...] = ()
    # The time to make a batch, as a share of that plus an FP32 step.
    loading_share: float | None = None


@dataclass(frozen=True)
class Recommendation:
    """The mode to train in, and why."""

    mode: str
    summary: str
    from_batch_size: int | None = None
    speedup: float | None = None
    reasons: tuple[str, ...] = ()
    # Why the fastest row is not the one that is recommended.
    passed_over: str | None = None


@dataclass(frozen=True)
class Bench:
    """The result of `bench`."""

    recommendation: Recommendation
    results: tuple[Timing, ...]
    facts: Facts
    run: Run
    # The time budget, in seconds.
    timeout: float

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = plain(
            {
                "schema": SCHEMA,
                "recommendation": dataclasses.asdict(self.recommendation),
                "results": [vars(row) | {"samples_per_second": row.samples_per_second} for row in self.results],
                "device": dataclasses.asdict(self.facts),
                "run": dataclasses.asdict(self.run),
            }
        )
        return data
