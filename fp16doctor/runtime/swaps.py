"""Changes what one call of a module computes with, and leaves its stored weights alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.loop import points
from fp16doctor.runtime.arguments import Arguments, Call, call_converted
from fp16doctor.runtime.parallel import is_fsdp2_unit
from fp16doctor.torch_support import private
from fp16doctor.torch_support.quantised import as_plain_products, is_quantised
from fp16doctor.torch_support.tensors import HALF_DTYPES, is_plain, temporary_cast, widen

Runner = Callable[[Call, nn.Module, Arguments], Any]
# A module's table of weights or buffers, a name in it, and the tensor that is stored there.
Slot = tuple[dict[str, Any], str, Tensor]

# A language model's head can be a third of its weights, so one this large is cast a piece at a time.
_LARGEST_CAST = 2**24
# These children's weights are used without a call to the child.
UNCALLED = (nn.ParameterList, nn.ParameterDict, nn.modules.linear.NonDynamicallyQuantizableLinear)


def inside_hooks(run: Runner, call: Call, module: nn.Module, arguments: Arguments) -> Any:
    """Put `run` around `forward` alone, so that the module's hooks come outside it."""
    forward, replaced = module.forward, vars(module).get("forward")
    vars(module)["forward"] = lambda *args, **kwargs: run(
        lambda _, *given, **named: forward(*given, **named), module, (args, kwargs)
    )
    try:
        return call(module, *arguments[0], **arguments[1])
    finally:
        del vars(module)["forward"]
        if replaced is not None:
            vars(module)["forward"] = replaced


def call_widened(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    """Make the call with FP32 arguments and weights."""
    if is_fsdp2_unit(module):
        # FSDP's own hooks gather the weights in FP16 and narrow the arguments.
        return inside_hooks(_widened, call, module, arguments)
    if is_quantised(module):
        with as_plain_products([module], torch.float32):
            return call_converted(call, module, arguments, widen)
    return _widened(call, module, arguments)


def widening_layers(is_on: Callable[[], bool] = lambda: True) -> contextlib.AbstractContextManager[None]:
    """For an FP32 run: each layer with 16-bit weights is called widened, as many check dtypes before any op runs.

    Linear layers and embeddings do not, and are left to Fp32Guard, which widens a slice of them at a time.
    """

    def around(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_half = any(
            getattr(weight, "dtype", None) in HALF_DTYPES for _, weight in private.own_parameters(module).items()
        )
        is_exempt = isinstance(module, (nn.Linear, nn.Embedding, torch.jit.ScriptModule))
        if is_on() and (is_quantised(module) or (is_half and not is_exempt)):
            return call_widened(call, module, (args, kwargs))
        return call(module, *args, **kwargs)

    return points.MODULE_CALL.around(around)


def casting_frozen_layers(dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
    """Cast each frozen 16-bit linear weight only briefly. Autocast would keep every cast for the backward pass."""

    def of_piece(linear: Call, x: Tensor, piece: Tensor, bias: Tensor | None) -> Any:
        table = {"weight": temporary_cast(piece, dtype)}
        with _saving_the_originals([(table, "weight", piece)]):
            return linear(x, table["weight"], bias)

    def around(linear: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        device = weight.device.type
        is_other = is_plain(weight) and not weight.requires_grad and dtype != weight.dtype in HALF_DTYPES
        if not (is_other and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype):
            return linear(input, weight, bias)
        if weight.numel() <= _LARGEST_CAST or weight.dim() != 2:
            return of_piece(linear, input, weight, bias)
        rows = max(_LARGEST_CAST // weight.shape[1], 1)
        pieces = weight.split(rows)
        biases = [None] * len(pieces) if bias is None else bias.split(rows)
        return torch.cat([of_piece(linear, input, *pair) for pair in zip(pieces, biases, strict=True)], -1)

    return points.LINEAR.around(around)


@contextlib.contextmanager
def swapped(slots: list[Slot], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Put `change(tensor)` in each slot, for the length of a block."""
    try:
        for table, name, tensor in slots:
            table[name] = change(tensor)
        yield
    finally:
        for table, name, tensor in slots:
            table[name] = tensor


def slots_of(tables: list[dict[str, Any]]) -> list[Slot]:
    """The slots of all the tensors in these tables."""
    return [(table, name, value) for table in tables for name, value in table.items() if isinstance(value, Tensor)]


@contextlib.contextmanager
def weights_widened(module: nn.Module) -> Iterator[None]:
    """Put FP32 copies in place of the module's own 16-bit weights and buffers."""
    weights, buffers = _half_slots(module)
    slots = weights + buffers
    with swapped(slots, widen):
        if not slots or torch.compiler.is_compiling():
            yield
            return
        with _saving_the_originals([slot for slot in weights if not slot[2].requires_grad]):
            yield
        for index, (table, name, stored) in enumerate(slots):
            # The call may have changed its copy, as a norm does its statistics and a max-norm constraint its weight.
            if index >= len(weights) or (type(stored) is nn.Parameter and stored.requires_grad):
                with private.without_modes():
                    slots[index] = table, name, _updated(stored, table[name])


def _half_slots(module: nn.Module) -> tuple[list[Slot], list[Slot]]:
    """The module's own 16-bit weights, and its 16-bit buffers."""
    tables = private.weight_tables(module)
    for child in private.children(module).values():
        tables += private.weight_tables(child) if isinstance(child, UNCALLED) else []
    weights = [slot for slot in slots_of(tables) if slot[2].dtype in HALF_DTYPES]
    return weights, [slot for slot in slots_of([private.own_buffers(module)]) if slot[2].dtype in HALF_DTYPES]


def _widened(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    # Under autocast the weights are nearly always FP32 already.
    weights, buffers = _half_slots(module)
    if not weights and not buffers:
        return call_converted(call, module, arguments, widen)
    with weights_widened(module):
        return call_converted(call, module, arguments, widen)


def _updated(stored: Tensor, copy: Any) -> Any:
    if not isinstance(copy, Tensor) or copy.shape != stored.shape or stored.is_inference():
        return copy.to(stored.dtype) if isinstance(copy, Tensor) and not isinstance(stored, nn.Parameter) else stored
    stored.data.copy_(copy.data)
    return stored


def _saving_the_originals(frozen: list[Slot]) -> contextlib.AbstractContextManager[None]:
    """Have the graph keep each frozen weight as it is stored, and cast it again in the backward pass."""
    if not frozen or not torch.is_grad_enabled() or private.is_transforming():
        return contextlib.nullcontext()
    originals = {table[name].untyped_storage().data_ptr(): stored for table, name, stored in frozen if is_plain(stored)}
    # All else goes on to whoever was saving tensors before, such as a checkpoint.
    outer_pack, outer_unpack = private.saved_tensor_hooks() or (Tensor.detach, lambda tensor: tensor)

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        stored = originals.get(tensor.untyped_storage().data_ptr()) if is_plain(tensor) else None
        if stored is None:
            packed = outer_pack(tensor)
            return lambda: outer_unpack(packed)
        dtype, layout = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: temporary_cast(stored.detach(), dtype).as_strided(*layout)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())
