"""Puts a script's models and loss under FP16 autocast."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp16doctor.listeners.amp.need import Need
from fp16doctor.listeners.amp.plain_data import PlainDataInFp32
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.runtime.catch.replay import is_replaying
from fp16doctor.runtime.precision import without_weight_cache
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import HALF_DTYPES, widen
from fp16doctor.torch_support.trees import map_tensors, tensors_in


def turn_bf16_blocks_to_fp16(loop: Loop, need: Need) -> None:
    """Make the script's bfloat16 blocks FP16. Call this before other listeners subscribe, so that they hear of FP16."""

    def on_block(block: events.Block) -> None:
        if block.dtype == torch.bfloat16 and not block.is_ours and need.turns_bf16():
            block.dtype = block.autocast.fast_dtype = torch.float16

    loop.on(events.Block, on_block)


class AddedAutocast:
    """Opens a block at a model's call and closes it at the backward pass, as torch's own recipe would have it.

    A script that opens a 16-bit block is left to its own blocks. `block_on` makes the context for a device type.
    """

    def __init__(
        self, loop: Loop, block_on: Callable[[str], contextlib.AbstractContextManager[Any]], need: Need
    ) -> None:
        self._loop, self._block_on, self._need = loop, block_on, need
        self._has_own_blocks = False
        # How many calls of models and checkpoints are running, each inside the one before.
        self._depth = 0
        self._open: contextlib.ExitStack | None = None
        # The script's blocks around the added one. They are all off or FP32, so the script's own AMP is off.
        self._around: list[events.Block] = []
        self._plain_data = PlainDataInFp32(self._outside_the_block)
        loop.on(events.Block, self._on_block)
        loop.on(events.BlockEnds, self._on_block_end)
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.Checkpoint, self._on_checkpoint)
        loop.on(events.Backward, self._on_backward)
        loop.on(events.StepBegins, lambda _: self.close())
        loop.hold(contextlib.closing(self))
        loop.hold(contextlib.closing(self._plain_data))

    def _on_block(self, block: events.Block) -> None:
        is_for_training = block.dtype in HALF_DTYPES and not block.is_ours and torch.is_grad_enabled()
        self._has_own_blocks |= is_for_training and self._is_in_the_loops_own_code()

    def _on_block_end(self, ending: events.BlockEnds) -> None:
        if ending.block in self._around:
            self.close()

    def _on_call(self, call: events.ModuleCall) -> Any:
        if call.model is None or not self._need.adds_autocast(call.model):
            return call.proceed()
        result = self._under_a_block(call, next(call.model.parameters()), call.model.training)
        if not self._need.adds_autocast(call.model):
            # The model has turned out to open a block of its own.
            self.close()
        return result

    def _on_checkpoint(self, call: events.Checkpoint) -> Any:
        """Open the block ahead of a checkpoint, which may call the model. Its second run would else be in FP32."""
        given = next(tensors_in(call.args), None)
        if given is None or not self._is_in_the_loops_own_code() or not self._need.adds_autocast(None):
            return call.proceed()
        return self._under_a_block(call, given, True)

    def _under_a_block(self, call: events.Call[Any], on_device: torch.Tensor, is_training: bool) -> Any:
        """Call a model or a checkpoint. All of its ops are under autocast, also those on plain data."""
        self._plain_data.switch(False)
        self._depth += 1
        try:
            return self._proceed(call, on_device, is_training)
        finally:
            self._depth -= 1
            self._plain_data.switch(self._open is not None and not self._depth)

    def _proceed(self, call: events.Call[Any], on_device: torch.Tensor, is_training: bool) -> Any:
        is_inner = self._depth > 1 and self._open is None
        is_export = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        if is_export and self._depth == 1:
            # An export is of the model as the script has it, also after a call that led to no backward pass.
            self._close_outside_guards()
        if self._has_own_blocks or is_inner or is_replaying() or is_export:
            return call.proceed()
        is_training &= torch.is_grad_enabled()
        if self._open is not None:
            return call.proceed() if is_training else map_tensors(widen, call.proceed())
        around = self._scripts_blocks()
        with contextlib.ExitStack() as block:
            # The block may outlast a change to the weights, which the cache would not see.
            block.enter_context(without_weight_cache())
            block.enter_context(self._block_on(on_device.device.type))
            result = call.proceed()
            if is_training:
                self._open, self._around = block.pop_all(), around
                return result
        # Evaluation has no backward pass to end at, so its code after the model gets FP32, as it always did.
        return map_tensors(widen, result)

    def _on_backward(self, call: events.Backward) -> Any:
        self.close()
        return call.proceed()

    def close(self) -> None:
        """Close the block, unless a model or one of the script's guards is running, whose end would open it again."""
        if not self._loop.is_in_model:
            self._close_outside_guards()

    def _close_outside_guards(self) -> None:
        # Inference mode, like a guard, puts the autocast state back as it ends.
        if self._open is not None and self._scripts_blocks() == self._around and not torch.is_inference_mode_enabled():
            block, self._open, self._around = self._open, None, []
            self._plain_data.switch(False)
            block.close()

    @contextlib.contextmanager
    def _outside_the_block(self) -> Iterator[None]:
        """Suspend the added block, for torch and for the other listeners. A block that the script has opened holds."""
        if not self._loop.is_on_its_thread() or self._scripts_blocks() != self._around:
            yield
            return
        blocks, self._loop.blocks = self._loop.blocks, list(self._around)
        try:
            with private.autocast_excluded():
                yield
        finally:
            self._loop.blocks = blocks

    def _is_in_the_loops_own_code(self) -> bool:
        return self._loop.is_on_its_thread() and not self._loop.is_in_model and private.running_node() is None

    def _scripts_blocks(self) -> list[events.Block]:
        return [block for block in self._loop.blocks if not block.is_ours]
