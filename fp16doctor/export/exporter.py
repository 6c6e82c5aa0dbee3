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
from fp16doctor.errors import UserCodeError, user_code
from fp16doctor.export import batches, configs, folder, networks, obstacles, planning
from fp16doctor.export.calls import Call
from fp16doctor.export.planning import FP32_TOLERANCE, Plan
from fp16doctor.export.trials import Errors, Outcomes
from fp16doctor.export.weights import floating, replaced
from fp16doctor.records.export import Evidence, Export, Obstacle
from fp16doctor.records.profile import Run
from fp16doctor.records.quantities import counted
from fp16doctor.replay.opening import open_runner
from fp16doctor.replay.progress import OnProgress, quietly
from fp16doctor.replay.step_runner import Settings, StepRunner
from fp16doctor.replay.summaries import describe_run
from fp16doctor.workload.workload import Workload


def export(workload: Workload, settings: Settings, out: Path, on_progress: OnProgress = quietly) -> Export:
    """Fold the workload's model, write it to the empty folder `out`, and prove the result.

    The caller must discard `out` if the result has an obstacle. The model is changed in place, and cannot be used
    afterwards.
    """
    started = time.perf_counter()
    on_progress("Building the model", 0, None)
    # With `borrowed`, the runner would keep the original weights in memory to restore them.
    with open_runner(dataclasses.replace(workload, is_inference=True, borrowed=False), settings) as runner:
        job = _Job(runner, None if workload.is_captured else 2 * settings.steps, on_progress)
        outcome = job.proved(out)
        return job.result(outcome, describe_run("export", runner, settings, "inference", started))


def would_work(runner: StepRunner, steps: Collection[int]) -> bool:
    """Whether some fold cures these steps of an inference scan. Nothing is written, and the weights are put back."""
    # This is only a hint, and no failure of it may cost the user their report.
    with contextlib.suppress(Exception), contextlib.ExitStack() as undo:
        networks.check_weights(model := networks.bare(runner.model))
        for setting in (settings := configs.marked_settings(_parts_of(runner, model))):
            undo.callback(setting.change, setting.value)
        chosen = [one for step, one in enumerate(itertools.islice(runner.batches(), max(steps) + 1)) if step in steps]
        sample = batches.sample(runner, model, chosen, quietly)
        trials, eps = sample.trials, {setting.mark for setting in settings}
        fold = planning.plan(sample._replace(seen=trials.calls), eps, quietly).fold
        if any(fold.exponents):
            trials.rewind()
            for setting in settings:
                setting.change(setting.under(fold.epsilons))
            with replaced(model, fold.halving()):
                return trials.judged(trials.halved(model), trials.calls) <= OUTPUT_TOLERANCE
    return False


def _parts_of(runner: StepRunner, model: nn.Module) -> dict[str, nn.Module]:
    """The networks to write, by subfolder. That is "" for a single one; a script may have several."""
    has_several = runner.workload.is_captured and type(model) is nn.ModuleDict
    return dict(model.named_children()) if has_several else {"": model}


class _Job:
    """One export. The constructor runs the original model and plans the fold, and `proved` writes and checks it."""

    def __init__(self, runner: StepRunner, most_batches: int | None, on_progress: OnProgress) -> None:
        self._model, self._on_progress = networks.bare(runner.model), on_progress
        networks.check_weights(self._model)
        # The limits go into the model card, and the notes only into the report.
        self._limits, self._notes = list[str](), list[str]()
        sample = batches.sample(runner, self._model, itertools.islice(runner.batches(), most_batches), on_progress)
        self._trials = sample.trials
        if sample.has_failed_to_generate:
            self._limits.append("The model's generate() raised, so no KV cache was tested.")
        self._merge_adapters()
        self._parts = _parts_of(runner, self._model)
        self._settings = configs.marked_settings(self._parts)
        self._trials.changed_model()
        self._plan = planning.plan(sample, {setting.mark for setting in self._settings}, on_progress)
        self._limits += _untested(self._plan, self._trials.calls)

    def proved(self, out: Path) -> Evidence | Obstacle:
        """Compare in FP32, write the folder, and compare what is loaded from it in FP16."""
        trials, plan = self._trials, self._plan
        self._on_progress("Comparing in FP32", 0, None)
        if (error := self._worst(in_fp32 := trials.folded(plan.fold, trials.calls))) > FP32_TOLERANCE:
            return obstacles.overflow(plan) or obstacles.changed_function(plan, error)
        self._on_progress("Writing", 0, None)
        self._halve()
        loaded = {name: self._written_and_loaded(part, out / name) for name, part in self._parts.items()}
        self._on_progress("Comparing in FP16", 0, None)
        try:
            in_half = trials.halved(loaded[""] if "" in loaded else nn.ModuleDict(loaded))
        except UserCodeError as raised:
            return obstacles.in_half(plan, math.inf, str(raised))
        if (error := self._worst(in_half)) > OUTPUT_TOLERANCE:
            return obstacles.in_half(plan, error, None)
        scored = [*plan.unseen, *plan.only_seen(trials.calls)]
        return self._evidence(trials.errors(in_fp32, scored), trials.errors(in_half, scored))

    def result(self, outcome: Evidence | Obstacle, run: Run) -> Export:
        fold, caveats = self._plan.fold, (*run.caveats, *self._limits, *self._notes)
        run = dataclasses.replace(run, steps=len(self._trials.calls), caveats=caveats)
        if isinstance(outcome, Obstacle):
            return Export(run, obstacle=outcome)
        changed = {name: number for name, number in fold.weights.numbers.items() if fold.exponents[number]}
        scaled = (setting for setting in self._settings if setting.mark in fold.epsilons)
        return Export(
            run,
            exponents={name: fold.exponents[number] for name, number in changed.items()},
            offsets={name: fold.offsets[number] for name, number in changed.items() if number in fold.offsets},
            config={one.name: (one.value, one.under(fold.epsilons)) for one in scaled},
            evidence=outcome,
            loaders={name: folder.library_of(part) and type(part).__name__ for name, part in self._parts.items()},
            base_model=folder.hub_name(self._model),
            limits=tuple(self._limits),
        )

    def _merge_adapters(self) -> None:
        """Merge any adapters into the weights. This follows the original's run, so that the proof covers the merge."""
        self._trials.rewind()
        if networks.merge_adapters(self._model):
            self._limits.append("The adapters were merged into the weights.")

    def _worst(self, outcomes: Outcomes) -> float:
        """The error over the unseen calls or over all of them, whichever is larger.

        While a value still overflows, a few wrong outputs are not excused as flipped choices.
        """
        trials, is_strict = self._trials, obstacles.overflow(self._plan) is not None
        groups = (self._plan.unseen, trials.calls)
        return max(
            trials.errors(outcomes, one).of_spread if is_strict else trials.judged(outcomes, one) for one in groups
        )

    def _halve(self) -> None:
        """Fold and halve the model in place, a tensor at a time."""
        self._trials.rewind()
        fold, halved = self._plan.fold, self._plan.fold.halving()
        for tensor in floating(self._model):
            tensor.grad, tensor.data = None, halved(tensor)
        for setting in self._settings:
            setting.change(setting.under(fold.epsilons))

    def _written_and_loaded(self, part: nn.Module, out: Path) -> nn.Module:
        with user_code("Saving the model"):
            folder.write(part, out)
        if folder.library_of(part) == "transformers" and not folder.write_processor(part, out):
            self._notes.append(f"No tokenizer or processor was found for {type(part).__name__}, so none is written.")
        return folder.reloaded(part, out)

    def _evidence(self, in_fp32: Errors, in_half: Errors) -> Evidence:
        """The figures for a fold that has passed. Any doubts about it are added to the limits."""
        if in_half.of_spread > OUTPUT_TOLERANCE or in_fp32.of_spread > FP32_TOLERANCE:
            self._limits.append("Most outputs are close, and a few far off: rounding may flip the model's choices.")
        if (hidden := obstacles.overflow(self._plan)) is not None and hidden.value is not None:
            self._limits.append(f"{hidden.value._replace(file=None)} still overflows, to little effect on these calls.")
        peaks = [(size.peak, peak) for _, site, size, peak in self._plan.peaks() if site.op]
        before, after = (max(column) for column in zip((0.0, 0.0), *peaks, strict=True))
        return Evidence(len(self._plan.unseen), in_fp32.relative, in_half.relative, before, after)


def _untested(plan: Plan, calls: list[Call]) -> list[str]:
    """Sentences for the model card on what the proof did not cover."""
    fates = zip(plan.unreached, ("Each took the factor of its like", "None was given a factor"), strict=True)
    found = [
        f"No batch reached {counted(len(names), 'weight')}, such as {names[0]}. {fate}, and none was tested in FP16."
        for names, fate in fates
        if names
    ]
    kinds = ", ".join(dict.fromkeys(call.kind for call in plan.only_seen(calls)))
    if kinds:
        found.append(f"No other call of {kinds} was left for the proof, so it used what the solver had seen.")
    return found
