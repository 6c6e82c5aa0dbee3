"""Workload → Export: plans a fold, proves it in FP32, writes it, and proves what was written in FP16."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Collection
from pathlib import Path

from torch import nn

from fp16doctor.analysis.thresholds import OUTPUT_TOLERANCE
from fp16doctor.errors import InputError, UserCodeError
from fp16doctor.export import batches, folder, networks, obstacles, planning
from fp16doctor.export.planning import Plan
from fp16doctor.export.trials import Errors, Trials
from fp16doctor.export.weights import floating, replaced
from fp16doctor.records.export import Evidence, Export, Obstacle
from fp16doctor.records.quantities import counted
from fp16doctor.replay.opening import open_runner
from fp16doctor.replay.progress import OnProgress, quietly
from fp16doctor.replay.step_runner import Settings, StepRunner
from fp16doctor.replay.summaries import describe_run
from fp16doctor.workload.workload import Workload


def export(workload: Workload, settings: Settings, out: Path, on_progress: OnProgress = quietly) -> Export:
    """Fill the empty folder `out`, which must be discarded if the result has an obstacle. The model is used up."""
    started = time.perf_counter()
    on_progress("Building the model", 0, None)
    # A borrowed model's original weights would be kept, to be put back.
    with open_runner(dataclasses.replace(workload, is_inference=True, borrowed=False), settings) as runner:
        job = _Job(runner, out, on_progress)
        outcome = job.run(len(list(runner.batches())) if workload.is_captured else 2 * settings.steps)
        run = describe_run("export", runner, settings, "inference", started)
    caveats, fold = (*run.caveats, *job.limits, *job.notes), job.plan.fold
    run = dataclasses.replace(run, steps=len(job.trials.calls), caveats=caveats)
    if isinstance(outcome, Obstacle):
        return Export(run, obstacle=outcome)
    changed = {name: number for name, number in fold.weights.numbers.items() if fold.exponents[number]}
    exponents = {name: fold.exponents[number] for name, number in changed.items()}
    offsets = {name: fold.offsets[number] for name, number in changed.items() if number in fold.offsets}
    loaders = {name: folder.library_of(part) and type(part).__name__ for name, part in job.parts.items()}
    return Export(run, exponents, offsets, outcome, None, loaders, folder.hub_name(job.model), tuple(job.limits))


def would_work(runner: StepRunner, steps: Collection[int]) -> bool:
    """Whether some fold cures these steps of an inference scan. Nothing is written, and the weights are put back."""
    with contextlib.suppress(InputError):
        networks.check_weights(model := networks.bare(runner.model))
        chosen = [one for step, one in enumerate(itertools.islice(runner.batches(), max(steps) + 1)) if step in steps]
        trials, _, read_outside, _ = batches.sample(runner, model, chosen, quietly)
        fold = planning.plan(trials, trials.calls, read_outside, quietly).fold
        if any(fold.exponents):
            in_fp32 = trials.errors(trials.folded(fold, trials.calls), trials.calls)
            trials.rewind()
            with replaced(model, fold.halving()):
                in_half = trials.errors(trials.halved(model), trials.calls)
            return trials.judged(in_fp32) <= planning.FP32_TOLERANCE and trials.judged(in_half) <= OUTPUT_TOLERANCE
    return False


class _Job:
    """One export. `limits` go into the model card, and `notes` only into the report."""

    trials: Trials
    plan: Plan

    def __init__(self, runner: StepRunner, out: Path, on_progress: OnProgress) -> None:
        self._runner, self._out, self._on_progress = runner, out, on_progress
        self.model, self.limits, self.notes = networks.bare(runner.model), list[str](), list[str]()
        self._has_several = runner.workload.is_captured and type(self.model) is nn.ModuleDict

    @property
    def parts(self) -> dict[str, nn.Module]:
        """Each network, by its subfolder. A script may call several."""
        return dict(self.model.named_children()) if self._has_several else {"": self.model}

    def run(self, count: int) -> Evidence | Obstacle:
        self._make_plan(count)
        trials, plan, unseen = self.trials, self.plan, self.plan.unseen or self.trials.calls
        self._on_progress("Comparing in FP32", 0, None)
        in_fp32 = trials.folded(plan.fold, trials.calls)
        if (error := max(trials.judged(trials.errors(in_fp32, calls)) for calls in (unseen, trials.calls))) > (
            planning.FP32_TOLERANCE
        ):
            return obstacles.overflow(plan) or obstacles.changed_function(plan, error)
        loaded = self._written_and_loaded()
        self._on_progress("Comparing in FP16", 0, None)
        try:
            in_half = trials.halved(loaded)
        except UserCodeError as raised:
            return obstacles.in_half(plan, math.inf, str(raised))
        if (error := max(trials.judged(trials.errors(in_half, calls)) for calls in (unseen, trials.calls))) > (
            OUTPUT_TOLERANCE
        ):
            return obstacles.in_half(plan, error, None)
        return self._evidence(trials.errors(in_fp32, unseen), trials.errors(in_half, unseen))

    def _make_plan(self, count: int) -> None:
        networks.check_weights(self.model)
        if any(weight.grad is not None for weight in self.model.parameters()):
            self.notes.append("The script trains. These are the weights that it starts from, not those it ends with.")
        found = batches.sample(
            self._runner, self.model, itertools.islice(self._runner.batches(), count), self._on_progress
        )
        self.trials = found.trials
        self.trials.rewind()
        if networks.merge_adapters(self.model):
            self.trials.changed_model()
            self.limits.append("The adapters were merged into the weights.")
        self.plan = planning.plan(self.trials, found.seen, found.read_outside, self._on_progress)
        self.limits += ["The model's generate() raised, so no KV cache was tested."] * found.has_failed_to_generate
        for names, fate in zip(
            self.plan.unreached, ("took the factors of their like", "kept their values"), strict=True
        ):
            if names:
                self.limits.append(
                    f"No batch reached {counted(len(names), 'weight')}, such as {names[0]}. They {fate}, "
                    "and were not tested in FP16."
                )

    def _written_and_loaded(self) -> nn.Module:
        self._on_progress("Writing", 0, None)
        self.trials.rewind()
        halved = self.plan.fold.halving()
        for tensor in floating(self.model):
            tensor.grad, tensor.data = None, halved(tensor)
        # It holds the new weights, which must go before they are loaded again.
        del halved
        loaded = {}
        for name, part in self.parts.items():
            folder.write(part, self._out / name)
            if folder.library_of(part) == "transformers" and not folder.write_processor(part, self._out / name):
                self.notes.append(f"No tokenizer or processor was found for {type(part).__name__}, so none is written.")
            loaded[name] = folder.reloaded(part, self._out / name)
        return nn.ModuleDict(loaded) if self._has_several else loaded[""]

    def _evidence(self, in_fp32: Errors, in_half: Errors) -> Evidence:
        if not self.plan.unseen:
            self.limits.append("No batch was left for the proof, so it used those that the solver had seen.")
        if in_half.of_spread > OUTPUT_TOLERANCE or in_fp32.of_spread > planning.FP32_TOLERANCE:
            self.limits.append("Most outputs are close, and a few far off: rounding may flip the model's choices.")
        if (hidden := obstacles.overflow(self.plan)) is not None and hidden.value is not None:
            self.limits.append(
                f"{hidden.value._replace(file=None)} still overflows, to little effect on these batches."
            )
        peaks = [(size.peak, peak) for _, site, size, peak in self.plan.peaks() if site.op]
        before, after = (max(column) for column in zip((0.0, 0.0), *peaks, strict=True))
        return Evidence(len(self.plan.unseen), in_fp32.relative, in_half.relative, before, after)
