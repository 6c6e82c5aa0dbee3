"""Collects the code beside the training step that computes in FP16: evaluation, metrics, matching costs and logs."""

from weakref import WeakSet

from fp16doctor.listeners.capture.outputs import last_calls, output_calls, rounds, tape_of_outputs
from fp16doctor.listeners.capture.tape import Call, Tape
from fp16doctor.listeners.capture.taping import TapeRecorder
from fp16doctor.torch_support.frames import Line

# Each costs several forward passes, and a loop seldom has more pieces of code beside its step.
_MOST_TAPES = 3


class SideCode:
    """Keeps the latest tape of each piece of code with no loss, unless it has over `most_calls` model calls."""

    def __init__(self, recorder: TapeRecorder, most_calls: int) -> None:
        # Whether a model was called for anything but a loss.
        self.has_evaluated = False
        self._recorder, self._most_calls = recorder, max(most_calls, 2)
        self._trained: WeakSet[Call] = WeakSet()
        # The lines that feed a step with gradients off, as a teacher's or a frozen encoder's call does.
        self._feeding: set[Line] = set()
        self._tapes: dict[frozenset[Line], Tape] = {}
        # The lines of the tape that holds a fault, which no later tape may replace.
        self._final: frozenset[Line] = frozenset()

    @property
    def tapes(self) -> list[Tape]:
        return list(self._tapes.values())[-_MOST_TAPES:]

    def trained_by(self, tape: Tape) -> None:
        """Exclude a training step's calls, which are compared as a part of that step."""
        self._trained.update(tape.calls)
        self._feeding.update(call.line for call in tape.calls if not call.with_grad)

    def collect(self, is_wanted: bool, is_final: bool) -> None:
        """Make a tape of the recorded calls that led to no loss. Call it just before the next step begins.

        Args:
            is_wanted: Whether to make one even if those calls include no model.
            is_final: Whether the tape holds a fault, and so must not be replaced by a later one of the same code.
        """
        calls, self._recorder.calls = self._recorder.calls or [], []
        beside = list(filter(self._is_beside, calls))
        has_evaluated = any(call.models for call in beside)
        self.has_evaluated |= has_evaluated
        if not (is_wanted or is_final or has_evaluated) or not any(map(rounds, beside)):
            return
        # The first of each line, which is that of the first batch.
        by_line = {call.line: call for call in output_calls(last_calls(beside)) if self._is_beside(call)}
        outputs = [call for call in by_line.values() if self._is_worth_it(call)]
        if outputs and (lines := frozenset(call.line for call in outputs)) != self._final:
            self._final = lines if is_final else self._final
            self._tapes.pop(lines, None)
            self._tapes[lines] = tape_of_outputs(outputs)

    def _is_beside(self, call: Call) -> bool:
        """Whether the call is no part of a step that has ended, nor of the one that is about to begin."""
        return call not in self._trained and (call.with_grad or call.line not in self._feeding)

    def _is_worth_it(self, output: Call) -> bool:
        tape = Tape(output)
        has_own_rounding = any(rounds(call) for call in tape.calls if self._is_beside(call))
        return has_own_rounding and tape.failure is None and tape.model_calls <= self._most_calls
