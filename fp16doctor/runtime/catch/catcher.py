"""Decides, for one model, which steps to trace and what each step's evidence calls for.

A healthy step is only read. The model is replayed only after a non-finite loss or output, and the scale is moved only
along with a cure.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fp16doctor.analysis.thresholds import NARROWEST_WINDOW
from fp16doctor.diagnosis import catch_reasons
from fp16doctor.errors import TrainingFault
from fp16doctor.formats import power_of_two_below
from fp16doctor.records.profile import Site
from fp16doctor.records.scaling import ROOM_TO_OVERFLOW
from fp16doctor.runtime import anchor, parallel, regions
from fp16doctor.runtime.catch.faults import Evidence, Fault
from fp16doctor.runtime.catch.investigator import Investigator
from fp16doctor.runtime.catch.progress import Progress
from fp16doctor.runtime.catch.replay import is_replaying
from fp16doctor.runtime.catch.responder import Policy, Responder, log
from fp16doctor.runtime.catch.stack_tracker import ELSEWHERE
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support import private
from fp16doctor.torch_support.wrappers import without_wrappers

# Underflow and hidden overflow skip no step, so some steps are traced: early ones, then one in a thousand.
_EARLY_PROBES = (0, 32)
_PROBE_INTERVAL = 1000
# Tracing is slow, so the wait for a rare fault to come again has an end. It halves each time that nothing is cured.
_LONGEST_WAIT = 500
# Healthy runs overflow too, but seldom twice within this many steps.
_RECENT = 32
# One cure can uncover the next fault in the same batch, or hand FP32 to code that cannot take it.
_MOST_ROUNDS = 64
# When every gradient is zero, nothing tells how far the scale can rise.
_LARGEST_RAISE = 2.0**12
# A GAN opens up to this many blocks before it scales a loss. With more, the loop may be dropping its steps.
_USUAL_BLOCKS = 3

# A loss may come from several models, each with a Catcher of its own. Unlike a set, this keeps their order.
catchers: WeakKeyDictionary["Catcher", None] = WeakKeyDictionary()


class StepEnd(NamedTuple):
    """How a step ended, for the scaler that took it."""

    scaler: Scaler
    skipped: bool
    # For each of the step's losses that does not depend on the scale. Empty if all were finite.
    losses_failed: list[bool]
    # The step used scaled gradients from `autograd.grad`, so whatever came after them may fail from the scale alone.
    depends_on_scale: bool
    # Another model's Catcher has cured the step already.
    is_cured: bool = False


@dataclass
class _Drops:
    """The signs of a loop that drops a step whose loss is not finite: blocks that lead to no scaled loss."""

    blocks_since_loss: int = 0
    # With more blocks than this in a row, catch looks into them.
    most_blocks: int = _USUAL_BLOCKS
    # Whether the running step has had such a block.
    had_unused_block: bool = False
    # After a look that cured nothing, there is no other before this step.
    next_look: int = 0


class Catcher:
    """Catch for one model. `Precision.autocast` opens `block`, and a StepWatcher reports the rest."""

    def __init__(self, model: nn.Module, enforcement: Enforcement, scaler: Scaler, policy: Policy) -> None:
        self.progress = Progress()
        self._enforcement, self._scaler, self._policy = enforcement, scaler, policy
        name_of_stranger = functools.partial(_name_of_stranger, anchor.of(without_wrappers(model)))
        self._responder = Responder(enforcement, policy)
        self._investigator = Investigator(
            model, enforcement, scaler, name_of_stranger, self._responder.report_own_error
        )
        self._investigator.save_state()
        # Another model's scaler may be the one that counts the steps.
        self._steps_of_others = 0
        self._wait = _LONGEST_WAIT
        self._is_in_block = self._has_placed = False
        self._drops = _Drops()
        catchers[self] = None

    @property
    def step(self) -> int:
        """The number of the step that is running, from 0."""
        return max(self._scaler.steps, self._steps_of_others)

    @property
    def is_in_a_step(self) -> bool:
        """Whether the model has run with gradients since a step last ended."""
        return self._investigator.has_begun

    def has_run(self) -> bool:
        """Whether the model has run since a step last ended."""
        self._investigator.calls.collect_compiled()
        return self._investigator.has_begun or bool(self._investigator.calls.latest())

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Open this around a step's forward pass, which is traced if that is due."""
        is_nested = self._is_in_block or private.running_node() is not None
        # DataParallel's threads open blocks of their own under an integration.
        if is_nested or is_replaying() or regions.is_on_replica_thread():
            yield
            return
        if not torch.is_grad_enabled():
            # It is evaluation, unless steps are failing: then it may be a teacher that hands on NaN.
            is_suspect = self.progress.bad_in_a_row > 0 and self._traces(self.step)
            with self._investigator.tracing(False) if is_suspect else contextlib.nullcontext():
                yield
            return
        looks_for_drops = self._note_block()
        self._investigator.begin_step()
        is_waiting = looks_for_drops or self.step < self.progress.record_until
        # Running compiled code eagerly changes its rounding, which only a run that is already failing can excuse.
        eagerly = is_waiting and self.progress.bad_in_a_row > 0 and self._policy.action != "warn"
        traces = looks_for_drops or self._traces(self.step)
        self._is_in_block = True
        try:
            with self._investigator.tracing(eagerly) if traces else contextlib.nullcontext():
                yield
        finally:
            self._is_in_block = False

    def saw_loss(self, loss: Tensor, scaler: Scaler) -> None:
        """Hear of a loss that is being scaled. In a traced step, its backward pass is followed."""
        self._drops.had_unused_block |= self._drops.blocks_since_loss > 1
        self._drops.blocks_since_loss = 0
        if self._traces(self.step):
            # The backward pass is read node by node only after some step has gone wrong.
            is_waiting = self.step < self.progress.record_until or scaler.get_scale() <= scaler.settings.lowest_useful
            self._investigator.follow(loss, scaler.settings.lowest_useful / scaler.get_scale() if is_waiting else None)

    def stop_tracing(self) -> None:
        """Record nothing more of this step."""
        if self._investigator.trace is not None:
            self._investigator.trace.stop()

    def end_step(self, end: StepEnd) -> bool:
        """Act on the step's evidence. Gives whether a skipped step had a cause other than the scale, now cured."""
        step = self.step - (end.scaler is self._scaler)
        try:
            if self._drops.had_unused_block and not end.skipped:
                self._look_at_unused_blocks(step)
            # Ranks exchange evidence only on steps that all of them know to be special.
            loss_failed = any(end.losses_failed) and not parallel.is_distributed()
            if not (end.skipped or loss_failed or self._traces(step)):
                self.progress.bad_in_a_row = 0
                return False
            evidence = self._investigator.live_evidence(end.skipped, end.losses_failed, not end.depends_on_scale)
            if end.skipped:
                return self._after_skipped_step(step, end, evidence) and self._may_move_scale()
            self._after_taken_step(step, end.scaler, evidence)
            return False
        finally:
            self._investigator.forget()
            self._investigator.calls.end_step()
            self._drops.had_unused_block, self._drops.blocks_since_loss = False, 0
            self._steps_of_others = 0 if end.scaler is self._scaler and step + 1 == self._scaler.steps else step + 1

    def remove(self) -> None:
        """Take catch off the model."""
        catchers.pop(self, None)
        self._investigator.forget()
        self._investigator.calls.remove()
        self._responder.remove()

    def _traces(self, step: int) -> bool:
        return step < self.progress.record_until or step in _EARLY_PROBES or step % _PROBE_INTERVAL == 0

    def _trace_next(self, step: int, count: int) -> None:
        self.progress.record_until = max(self.progress.record_until, step + 1 + count)

    def _wait_for_it_again(self, step: int) -> None:
        if self.progress.record_until <= step + 1:
            self._trace_next(step, self._wait)
            self._wait = max(self._wait // 2, 1)

    def _may_move_scale(self) -> bool:
        """Whether catch may set the scale, which it must not if some ranks would not hear of it."""
        return not parallel.is_distributed() or self._investigator.group is not None

    def _after_skipped_step(self, step: int, end: StepEnd, evidence: Evidence) -> bool:
        progress, scaler, was_traced = self.progress, end.scaler, step < self.progress.record_until
        scale, faults = scaler.get_scale(), self._replayed(evidence.loss_failed) + evidence.faults
        if end.is_cured:
            # The NaN that another model handed on looks like bad data here.
            faults = tuple(fault for fault in faults if fault.curable)
        gap = None if progress.last_overflow is None else step - progress.last_overflow
        is_recent = gap is not None and gap <= _RECENT
        if self._cure(step, faults) or end.is_cured:
            if progress.scale_before is not None and (is_recent or was_traced) and self._may_move_scale():
                scaler.jump_to(max(progress.scale_before, scale))
            progress.scale_before, progress.record_until, progress.bad_in_a_row = None, 0, 0
            self._trace_next(step, 1)
            return True
        # A later loss of the step may have been computed from gradients that overflowed, as in SAM.
        is_plain = evidence.first_loss_failed or (bool(faults) and not evidence.loss_failed)
        is_routine = not is_plain and scale > scaler.settings.lowest_useful
        if progress.scale_before is None or not (is_recent or was_traced):
            progress.scale_before = scale
        progress.last_overflow = step
        if not is_routine:
            self._after_bad_step(step, faults, evidence, scaler is self._scaler)
        elif was_traced:
            # The trace has shown that a lower scale cures it.
            progress.scale_before, progress.record_until = None, 0
            self._trace_next(step, 1)
        else:
            self._trace_next(step, 2 * gap if gap and is_recent else 1)
        return False

    def _after_bad_step(self, step: int, faults: tuple[Fault, ...], evidence: Evidence, is_own_scaler: bool) -> None:
        progress = self.progress
        if not faults:
            # The first unplaced fault is usually placed, and cured, by the trace that follows.
            if is_own_scaler and not self._has_placed and (progress.bad_in_a_row or self._traces(step)):
                faults = (Fault(Site(), catch_reasons.for_unplaced(not evidence.loss_failed), False),)
                self._responder.respond(step, faults, progress.promotions)
            self._wait_for_it_again(step)
        else:
            progress.record_until, self._has_placed = 0, True
            if progress.bad_in_a_row < self._policy.patience:
                # So that the error can name the place.
                self._trace_next(step, 1)
        progress.bad_in_a_row += 1
        if is_own_scaler and progress.bad_in_a_row >= self._policy.patience and self._policy.action != "warn":
            place = faults[0] if faults else catch_reasons.for_unplaced(not evidence.loss_failed)
            raise TrainingFault(f"{progress.bad_in_a_row} bad steps in a row, up to step {step}. {place}.")

    def _after_taken_step(self, step: int, scaler: Scaler, evidence: Evidence) -> None:
        progress = self.progress
        before, progress.starved, progress.bad_in_a_row = progress.starved, evidence.starved, 0
        faults = self._replayed(evidence.loss_failed) + evidence.faults
        if not self._cure(step, faults, was_taken=True) and evidence.loss_failed and not faults:
            self._wait_for_it_again(step)
        if not evidence.starved:
            return
        scale = scaler.get_scale()
        higher = scaler.settings.clamp(
            scale * power_of_two_below(min(evidence.room / ROOM_TO_OVERFLOW, _LARGEST_RAISE))
        )
        if evidence.room >= NARROWEST_WINDOW and higher > scale and self._policy.action == "promote":
            if scaler is self._scaler and self._may_move_scale():
                log.warning("step %d: gradients flush to zero; the loss scale rises from %g to %g", step, scale, higher)
                scaler.jump_to(higher)
                self._trace_next(step, 1)
            progress.starved = ()
            return
        # One batch alone may give a module next to nothing to learn.
        again = tuple(
            Fault(Site(module=name), catch_reasons.STARVED, True) for name in evidence.starved if name in before
        )
        if self._responder.respond(step, again, progress.promotions) or not before:
            self._trace_next(step, 1)

    def _replayed(self, failed: bool) -> tuple[Fault, ...]:
        """The faults that replays find. With "warn" none is made, since a forward pass may have side effects."""
        if not failed or self._policy.action == "warn":
            return ()
        # A replay from poisoned state would blame the data.
        self._investigator.statistics.restore(norms_too=False)
        self._investigator.restore_carried_state()
        return self._investigator.replayed_faults()

    def _cure(self, step: int, faults: tuple[Fault, ...], was_taken: bool = False) -> bool:
        investigator, promotions = self._investigator, self.progress.promotions
        is_cured = self._responder.respond(step, faults, promotions)
        if is_cured:
            investigator.restore_carried_state()
            investigator.calls.mend_what_comes_back()
        for _ in range(_MOST_ROUNDS if is_cured else 0):
            if not self._responder.respond(step, investigator.replayed_faults(after_promotion=True), promotions):
                break
        if self._policy.action == "promote" and (faults or not was_taken):
            investigator.statistics.restore(norms_too=is_cured and not was_taken)
        self._wait = _LONGEST_WAIT if is_cured else self._wait
        return is_cured

    def _note_block(self) -> bool:
        """Count a block that opens, and give whether to trace it.

        Many blocks with no scaled loss mean that the loop is dropping steps whose loss is not finite.
        """
        self._drops.blocks_since_loss += 1
        if self._drops.blocks_since_loss <= self._drops.most_blocks or self._investigator.group is not None:
            return False
        if self._investigator.trace is None and not self._investigator.calls.any_failed():
            return True
        promotions = len(self.progress.promotions)
        self._look_at_unused_blocks(self.step, in_a_row=True)
        self._drops.most_blocks = (
            _USUAL_BLOCKS if len(self.progress.promotions) > promotions else 2 * self._drops.most_blocks
        )
        self._drops.blocks_since_loss = 1
        self._investigator.forget()
        return False

    def _look_at_unused_blocks(self, step: int, in_a_row: bool = False) -> None:
        investigator = self._investigator
        if not in_a_row and (step < self._drops.next_look or investigator.group is not None):
            return
        failed = investigator.calls.any_failed()
        if failed or in_a_row:
            live = investigator.live_evidence(skipped=True, losses_failed=[], trusts_backward=False).faults
            faults = self._replayed(failed) + live
            if failed and not faults:
                faults = (Fault(Site(), catch_reasons.DROPPED, False),)
            if not self._cure(step, faults):
                self._drops.next_look = step + _PROBE_INTERVAL


def _name_of_stranger(own: anchor.Anchor | None, module: nn.Module) -> str | None:
    """Name a module that is not the model's. One of a deep copy follows its original's promotions, and has its name."""
    if any(module in other._enforcement.names for other in list(catchers)):
        return ELSEWHERE
    return None if own is None else own.name_in_copy(module)
