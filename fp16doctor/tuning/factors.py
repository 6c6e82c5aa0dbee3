"""Which of a map's FP32 entries a power of two could replace, and which power leaves the widest margins."""

import contextlib
import functools
import math
from collections import Counter
from typing import Any, NamedTuple

import optuna
from torch import nn
from torch.jit import ScriptModule

from fp16doctor.analysis.loss_scale import window_from_histograms
from fp16doctor.analysis.thresholds import NARROWEST_WINDOW
from fp16doctor.formats import HALF
from fp16doctor.recording.flops import FlopRecorder
from fp16doctor.recording.ranges import RangeCollector
from fp16doctor.records.precision_map import LOSS
from fp16doctor.records.ranges import Range
from fp16doctor.records.resolution import is_within
from fp16doctor.records.scaling import ScaleWindow
from fp16doctor.runtime.rescale_entries import refusal
from fp16doctor.torch_support.trees import measurable_in
from fp16doctor.tuning.evaluator import TrialEvaluator
from fp16doctor.tuning.search_space import Switches

# A T4's published rates: FLOP/s on tensor cores and in FP32, and bytes a second.
_FP16_RATE, _FP32_RATE, _BANDWIDTH = 65e12, 8.1e12, 320e9
# The bytes read and written for each value by an elementwise op in FP16, and by one between FP16 and FP32.
_HALF_PASS, _CAST = 4, 6
# How many octaves (powers of two) from its first guess a factor is searched for.
_REACH = 8
_TRIALS = 120
_LARGEST_OCTAVE = 64


class Cure(NamedTuple):
    """A power-of-two factor on `module` that could replace `switches`. `kind` is "output" or "gradient"."""

    module: str
    kind: str
    switches: Switches
    # The first guess at the factor's log2, and the largest and the median magnitude of the values that it scales.
    octaves: int
    peak: float
    typical: float
    # The loss scales that suit the module's own gradients without a factor.
    window: ScaleWindow | None

    def scaled(self, value: float, factor: float) -> float:
        """The value under `factor`. An output is divided by it, and a gradient multiplied."""
        return value / factor if self.kind == "output" else value * factor


class Costs:
    """Measures one forward pass, and estimates from it the time that a map's products and casts take on a T4."""

    def __init__(self, evaluator: TrialEvaluator, chosen: Switches) -> None:
        reference, snapshot, inputs = evaluator.reference, evaluator.snapshots(1)[0], RangeCollector()
        recorder, self._read, self._written = FlopRecorder(reference.runner.tracker), Counter[str](), Counter[str]()

        def count(name: str, module: nn.Module, args: Any, output: Any) -> None:
            self._read[name] += sum(tensor.numel() for tensor in measurable_in(args))
            self._written[name] += sum(tensor.numel() for tensor in measurable_in(output))
            if name in chosen:
                inputs.on_output(name, module, [tensor.detach() for tensor in measurable_in(args)])

        with contextlib.ExitStack() as undo:
            for name, module in evaluator.space.modules.items():
                if any(is_within(switch, name) for switch in chosen) and not isinstance(module, ScriptModule):
                    undo.enter_context(module.register_forward_hook(functools.partial(count, name)))
            with reference.at(snapshot), reference.runner.step(snapshot, recorder=recorder) as step:
                step.forward()
        inputs.flush()
        self.inputs = {name: kinds["activation"] for name, kinds in inputs.ranges().items()}
        self._flops = {LOSS if name is None else name: flops for name, flops in recorder.flops.items()}

    def relative_time(self, chosen: Switches, cures: list[Cure]) -> float:
        """The estimated time with `chosen` in FP32, except where `cures` replace them, relative to plain FP16."""
        in_fp32 = chosen.difference(*(cure.switches for cure in cures))
        seconds = sum(flops / (_FP32_RATE if name in in_fp32 else _FP16_RATE) for name, flops in self._flops.items())
        moved = sum(self._read[name] * _CAST for name in in_fp32)
        moved += sum(self._read[cure.module] * _HALF_PASS + self._written[cure.module] * _CAST for cure in cures)
        return (seconds + moved / _BANDWIDTH) / max(sum(self._flops.values()) / _FP16_RATE, 1 / _FP16_RATE)


def possible_cures(
    evaluator: TrialEvaluator, chosen: Switches, costs: Costs, window: ScaleWindow | None, headroom: float
) -> list[Cure]:
    """The factors that the measured ranges call for and that are cheaper than FP32, largest saving first."""
    space, ranges = evaluator.space, evaluator.reference.ranges.ranges()
    free, named, cures = chosen - space.pinned - {LOSS}, space.named, list[Cure]()
    for name in (name for name in space.modules if name in space.switches):
        inside, module = space.with_weights(name), space.modules[name]
        if not inside or not inside <= free - frozenset().union(*(cure.switches for cure in cures)):
            continue
        own = window_from_histograms(ranges, space.subtree(name))
        output, given = ranges.get(name, {}).get("activation", Range()), costs.inputs.get(name, Range())
        peak = max(output.max or 0.0, given.max or 0.0)
        if peak * headroom > HALF.largest and refusal({"output": 1}, name, module, named) is None:
            octaves = math.ceil(math.log2(peak * headroom / HALF.largest))
            cures.append(Cure(name, "output", inside, octaves, peak, min(_median(output), _median(given)), own))
        elif (
            own
            and window
            and own.max >= NARROWEST_WINDOW * window.max
            and refusal({"gradient": 1}, name, module, named) is None
        ):
            octaves = min(int(math.log2(own.max / window.max)), _LARGEST_OCTAVE)
            typical = _median(ranges[name].get("gradient", Range()))
            cures.append(
                Cure(name, "gradient", space.subtree(name) & free, octaves, HALF.largest / own.max, typical, own)
            )
    times = {cure: costs.relative_time(chosen, [cure]) for cure in cures}
    return sorted((cure for cure in cures if times[cure] < costs.relative_time(chosen, [])), key=times.__getitem__)


def widest_margins(cures: list[Cure], window: ScaleWindow | None, seed: int) -> dict[Cure, float]:
    """Choose each cure's factor so that values stay furthest from both ends of the format's range.

    The factors are tuned together with the loss scale, on the measured ranges. No model is run.
    """
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    scales = (int(math.log2(window.min)), int(math.log2(window.max))) if window else (0, 0)
    study.enqueue_trial({f"factor {at}": cure.octaves for at, cure in enumerate(cures)} | {"scale": sum(scales) // 2})
    for _ in range(_TRIALS):
        trial = study.ask()
        scale = 2.0 ** trial.suggest_int("scale", *scales)
        margins = [scale / window.min, window.max / scale] if window else []
        for at, cure in enumerate(cures):
            low, high = (0, _REACH) if cure.kind == "output" else (-_REACH, 0)
            factor = 2.0 ** trial.suggest_int(f"factor {at}", max(cure.octaves + low, 1), cure.octaves + high)
            margins += _margins(cure, factor, scale if window else None)
        # The narrowest margin dominates the sum, and the others still count.
        study.tell(trial, sum(1 / margin for margin in margins))
    return {cure: 2.0 ** study.best_params[f"factor {at}"] for at, cure in enumerate(cures)}


def _margins(cure: Cure, factor: float, scale: float | None) -> list[float]:
    """The ratios by which the cure's values could grow or shrink before they leave the format's range."""
    margins = []
    if cure.kind == "output":
        margins += [HALF.largest * factor / cure.peak, cure.typical / factor / HALF.smallest_normal]
    if scale is not None and cure.window is not None:
        # Either kind of factor makes the gradients inside the module larger.
        margins += [scale * factor / cure.window.min, cure.window.max / (scale * factor)]
    return margins


def _median(measured: Range) -> float:
    below, total = 0, sum(measured.histogram.values())
    for exponent, count in sorted(measured.histogram.items()):
        if 2 * (below := below + count) >= total:
            return 2.0**exponent
    return math.inf
