"""Times every mode at every batch size, within a time budget."""

import dataclasses
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fp16doctor.bench import batches, device
from fp16doctor.bench.advice import recommend
from fp16doctor.bench.timed_step import ModeSwitcher
from fp16doctor.emulation.switch import is_emulating
from fp16doctor.errors import InputError, is_out_of_memory, user_code
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.timing import BENCH_MODES, FP16_MODES, Bench, Facts, Timing
from fp16doctor.replay.opening import open_runner
from fp16doctor.replay.progress import OnProgress, quietly
from fp16doctor.replay.step_runner import Settings, StepRunner
from fp16doctor.replay.summaries import describe_run
from fp16doctor.runtime.hardware import has_bf16
from fp16doctor.runtime.names import named_modules_for
from fp16doctor.runtime.rescale_entries import factors_by_module
from fp16doctor.workload.workload import Workload

# Modes take turns this many times, so that a drift in the machine's speed falls on all alike.
_ROUNDS = 3
_MOST_STEPS_A_TURN = 7
# A warm-up, one step for memory, and one timed.
_FEWEST_STEPS = 3


@dataclass
class _Cell:
    """The measurements so far of one mode at one batch size."""

    mode: str
    size: int
    times: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    status: str = "ok"
    finite: bool = True
    detail: str | None = None

    def timing(self) -> Timing:
        if not self.times or self.status != "ok":
            status = "out-of-time" if self.status == "ok" else self.status
            return Timing(self.mode, self.size, status=status, finite=self.finite, detail=self.detail)
        median = statistics.median(self.times)
        quartiles = statistics.quantiles(self.times, method="inclusive") if self.times[1:] else None
        spread = quartiles[2] - quartiles[0] if quartiles else None
        return Timing(self.mode, self.size, median, spread, self.peak_bytes, len(self.times), finite=self.finite)


def bench(
    workload: Workload,
    settings: Settings,
    given: PrecisionMap | None,
    sizes: Sequence[int],
    timeout: float,
    on_progress: OnProgress = quietly,
) -> Bench:
    """Time each mode at each of `sizes` within `timeout` seconds, and recommend one. `given` adds the mode "map"."""
    if is_emulating():
        raise InputError("bench times the device's own kernels. Remove emulate_cuda from the model file.")
    if given is not None and given.mode == "inference":
        raise InputError("bench times training steps, and this map is for inference.")
    started = time.perf_counter()
    on_progress("Building the model", 0, None)
    with open_runner(workload, settings, emulate=False, trains=True) as runner:
        factors_by_module(given.rescale if given else {}, named_modules_for(runner.model, given or PrecisionMap()))
        sweep = _Sweep(runner, given, device.examine(runner.device, runner.model), started + timeout)
        sizes = sorted(set(sizes)) or _default_sizes(runner)
        for done, size in enumerate(sizes):
            on_progress(f"Timing batch size {size}", done, len(sizes))
            sweep.time_size(size, sizes_left=len(sizes) - done)
        results = tuple(cell.timing() for cell in sweep.cells)
        run = describe_run("bench", runner, settings, "all", started)
    made_up = () if workload.build_optimizer else ("There is no build_optimizer(), so the steps use AdamW.",)
    is_cut = any(row.status == "out-of-time" for row in results)
    cut = (f"Some timings did not fit in the {timeout:g} s that --timeout allows.",) if is_cut else ()
    numerics = f"native on {sweep.facts.device_name}"
    run = dataclasses.replace(run, steps=sum(row.repeats for row in results), numerics=numerics, caveats=made_up + cut)
    return Bench(recommend(results, sweep.facts), results, sweep.facts, run, timeout)


def _default_sizes(runner: StepRunner) -> list[int]:
    own = batches.size_of(next(runner.endless_batches()))
    return sorted({max(own // 4, 2), own, 4 * own})


class _Sweep:
    """Times every mode at every batch size, in turns, within the time budget."""

    def __init__(self, runner: StepRunner, given: PrecisionMap | None, facts: Facts, deadline: float) -> None:
        self.cells: list[_Cell] = []
        self.facts = facts
        self._runner, self._deadline, self._switcher = runner, deadline, ModeSwitcher(runner, given)
        self._modes = [mode for mode in BENCH_MODES if mode != "map" or given is not None]
        self._supported = {"tf32": device.has_tf32(runner.device), "bf16": has_bf16(runner.device)}

    def time_size(self, size: int, sizes_left: int) -> None:
        cells = [
            _Cell(mode, size, status="ok" if self._supported.get(mode, True) else "unsupported") for mode in self._modes
        ]
        self.cells += cells
        if self._seconds_left() <= 0:
            return
        try:
            batch, loading_ms = batches.of_size(self._runner, size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            for cell in (cell for cell in cells if cell.status == "ok"):
                cell.status = "out-of-memory"
            return
        # Later sizes cost more, so this one gets at most an even share of what is left.
        share_ends = time.perf_counter() + self._seconds_left() / sizes_left
        for round_number in range(_ROUNDS):
            running = [cell for cell in cells if cell.status == "ok" and (cell.times or not round_number)]
            for position, cell in enumerate(running):
                turns_left = (_ROUNDS - round_number) * len(running) - position
                share = max(share_ends - time.perf_counter(), 0.0)
                if self._fits(cell, share, share / turns_left):
                    self._turn(cell, batch, share / turns_left)
        if cells[0].times:
            self.facts = dataclasses.replace(self.facts, loading_share=loading_ms / (loading_ms + min(cells[0].times)))

    def _fits(self, cell: _Cell, share: float, turn: float) -> bool:
        """Whether there is time for another turn. A step cannot be interrupted, so its time must be foreseen."""
        expected = self._expected_seconds(cell)
        if cell.times:
            return 2 * expected <= turn
        # The baseline, and the first FP16 timing, may take time from later sizes.
        essential = cell.mode == "fp32" or not any(other.times for other in self.cells if other.mode in FP16_MODES)
        return _FEWEST_STEPS * expected <= (self._seconds_left() if essential else share)

    def _turn(self, cell: _Cell, batch: Any, seconds: float) -> None:
        try:
            with self._switcher.turn(cell.mode) as timer:
                ends = time.perf_counter() + seconds
                warm_up = timer.run(batch) / 1000
                if 2 * warm_up > self._seconds_left():
                    return
                cell.peak_bytes = cell.peak_bytes or timer.peak_bytes(batch)
                for _ in range(_MOST_STEPS_A_TURN):
                    cell.times.append(timer.run(batch))
                    if time.perf_counter() + cell.times[-1] / 1000 > ends:
                        break
                cell.finite = cell.finite and timer.finite
        except Exception as error:
            self._failed(cell, error)

    def _failed(self, cell: _Cell, error: Exception) -> None:
        cell.status = "out-of-memory" if is_out_of_memory(error) else "failed"
        cell.detail = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        torch.cuda.empty_cache()
        # BatchNorm refuses a batch of one; only a model that runs at no size is bad input.
        never_ran = cell.mode == "fp32" and not any(other.times for other in self.cells)
        if isinstance(error, InputError) or (never_ran and cell.status == "failed" and cell.size > 1):
            with user_code(f"loss(), on a batch of {cell.size} (batches() may take a batch_size argument),"):
                raise error

    def _expected_seconds(self, cell: _Cell) -> float:
        """Estimate a step's time from this mode at the last size, or else from FP32 and the speed of a bare product."""
        timed = {(other.mode, other.size): min(other.times) / 1000 for other in self.cells if other.times}
        if known := [(size, seconds) for (mode, size), seconds in timed.items() if mode == cell.mode]:
            size, seconds = known[-1]
            return seconds * cell.size / size
        if halves := [seconds * cell.size / size for (mode, size), seconds in timed.items() if mode in FP16_MODES]:
            return halves[-1]
        ratio = self.facts.bf16_matmul_ratio if cell.mode == "bf16" else self.facts.matmul_ratio
        return timed.get(("fp32", cell.size), 0.0) * max(ratio or 1.0, 1.0)

    def _seconds_left(self) -> float:
        return self._deadline - time.perf_counter()
