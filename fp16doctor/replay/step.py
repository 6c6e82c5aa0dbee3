"""One training step: what it starts from, and one run of it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from fp16doctor.recording.choices import ChoiceReplayer, ChoiceScript
from fp16doctor.recording.ops import OpRecorder
from fp16doctor.recording.outputs import OutputSamples
from fp16doctor.recording.sketch import Sketches
from fp16doctor.recording.state import ModelState
from fp16doctor.recording.tracker import Listener, ModuleTracker
from fp16doctor.records.facts import BufferName, ChangedChoice, SquaredNorms
from fp16doctor.records.profile import Site

# Opens the precision that the loss code runs in.
Region = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass
class StepSnapshot:
    """All that is needed to run one step again, and what FP32 gave for it."""

    step: int
    batch: Any
    state: ModelState
    loss: float = math.nan
    gradients: Sketches = field(default_factory=dict)
    outputs: OutputSamples = field(default_factory=dict)
    # In inference, the tokens that FP32 generated from this batch, and the logits that it chose them from.
    generated: tuple[Tensor, Tensor] | None = None
    # Whether the loss and every gradient are finite.
    finite: bool = False
    non_finite_buffers: list[BufferName] = field(default_factory=list)
    # One for each FP32 run that has been made with nudged weights.
    noise_floors: list[dict[str, SquaredNorms]] = field(default_factory=list)
    # If set, every run of the step repeats FP32's discrete choices, apart from those that FP16 makes worse.
    script: ChoiceScript | None = None
    harmful_choices: list[ChangedChoice] = field(default_factory=list)
    # The `noise_floors` of this step under each script, by the sites that it leaves free.
    scripted_noise_floors: dict[frozenset[Site], list[dict[str, SquaredNorms]]] = field(default_factory=dict)

    def without_half_runs(self) -> "StepSnapshot":
        """The same step with FP32's results alone, to be judged in another format."""
        return replace(self, noise_floors=[], script=None, harmful_choices=[], scripted_noise_floors={})


class Step:
    """One forward and backward pass, under recorders.

    The last of `recorders` sees each op first. With no `tracker`, no module is hooked.
    """

    def __init__(
        self,
        loss: Callable[[], Tensor],
        region: Region,
        tracker: ModuleTracker | None = None,
        recorders: Sequence[OpRecorder] = (),
        listeners: Sequence[Listener] = (),
    ) -> None:
        self._loss, self._region = loss, region
        self._tracker, self._recorders, self._listeners = tracker, recorders, listeners

    @property
    def changed_choices(self) -> list[ChangedChoice]:
        """The discrete choices that the run would have made otherwise than its snapshot's script."""
        replayers = (recorder for recorder in self._recorders if isinstance(recorder, ChoiceReplayer))
        return [choice for replayer in replayers for choice in replayer.changed]

    def forward(self) -> Tensor:
        with self._region(), self._watched():
            return self._loss()

    def backward(self, loss: Tensor, scale: float = 1.0) -> None:
        if not loss.requires_grad:
            # Inference has no backward pass.
            return
        scaled = loss.float() * scale
        for recorder in self._recorders:
            recorder.phase = "backward"
        with self._watched():
            scaled.backward()

    def run(self, scale: float = 1.0) -> Tensor:
        """Run both passes, and give the loss."""
        loss = self.forward()
        self.backward(loss, scale)
        return loss.detach()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self._tracker is not None:
                undo.enter_context(self._tracker.tracking(*self._listeners))
            for recorder in self._recorders:
                undo.enter_context(recorder)
            yield
