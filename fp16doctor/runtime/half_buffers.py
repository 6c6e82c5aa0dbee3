"""Which buffers a half-weight mode stores in FP16: the constants, and none that training updates.

A constant such as a blur kernel must match the FP16 activations that it meets. A counter stops at 2,048 in FP16, and a
slow average never moves.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import restore_fp32

_WRITTEN = "_fp16doctor_written"
# For this many blocks, a buffer that has changed once is compared at each.
_EARLY_LOOKS = 16


@dataclass(eq=False)
class _Converted:
    """A buffer that is stored in FP16, as it was when it was last looked at."""

    module: nn.Module
    name: str
    original: Tensor
    seen: Tensor
    version: int
    # How often it has been written to, and how often that changed its values.
    marks: int = 0
    changes: int = 0

    @property
    def value(self) -> Tensor | None:
        return getattr(self.module, self.name, None)

    def is_unchanged(self, value: Tensor) -> bool:
        return torch.equal(self.original.to(value), value)


@contextlib.contextmanager
def noting_writes(module: nn.Module) -> Iterator[None]:
    """Mark each FP16 buffer that a module's call writes to. An update that FP16 rounds away shows only here."""
    table = private.own_buffers(module)
    before = {name: (buffer, private.version(buffer)) for name, buffer in table.items() if _is_half(buffer)}
    yield
    for name, (buffer, version) in before.items():
        now: Any = table.get(name)
        if _is_half(now) and (now is not buffer or private.version(buffer) != version):
            setattr(now, _WRITTEN, True)


def _is_half(buffer: Any) -> bool:
    return buffer is not None and buffer.dtype == torch.float16 and not buffer.is_inference()


def stays_fp32(module: nn.Module, buffer: Tensor) -> bool:
    """Whether a buffer needs no conversion: a norm takes FP32 statistics, and a 0-dim tensor widens no result."""
    return not buffer.dim() or bool(getattr(module, "track_running_stats", False))


def has_widened_buffer(module: nn.Module) -> bool:
    """Whether one of the module's buffers has gone back to FP32, since it was seen to change."""
    buffers = (buffer for buffer in private.own_buffers(module).values() if buffer is not None)
    return any(buffer.dtype == torch.float32 and not stays_fp32(module, buffer) for buffer in buffers)


class HalfBuffers:
    """Converts the modules' buffers, and widens any of them again that turns out to change."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._converted: list[_Converted] = []
        self._widened: list[_Converted] = []
        self._looks = 0
        for module in modules:
            table = private.own_buffers(module)
            for name, buffer in list(table.items()):
                if buffer is not None and buffer.dtype == torch.float32 and not stays_fp32(module, buffer):
                    table[name] = half = buffer.half()
                    self._converted.append(_Converted(module, name, buffer, half, private.version(half)))

    def owners(self) -> Iterator[nn.Module]:
        """The modules that have a converted buffer."""
        return (buffer.module for buffer in self._converted)

    def widen_those_that_change(self) -> None:
        """Call this between steps. One change from outside may be a checkpoint being loaded, so it takes two."""
        self._looks += 1
        for buffer in list(self._converted):
            value = buffer.value
            if value is None or value.dtype != torch.float16:
                continue
            is_marked = value is not buffer.seen or private.version(value) != buffer.version
            buffer.seen, buffer.version, buffer.marks = value, private.version(value), buffer.marks + is_marked
            # DDP's broadcast marks constants too, and a write through `.data` marks nothing, so the values decide.
            # Comparing them waits for the device, and so gets ever rarer.
            is_due = self._looks.bit_count() == 1 or (is_marked and buffer.marks.bit_count() == 1)
            if (is_due or (buffer.changes and self._looks < _EARLY_LOOKS)) and not buffer.is_unchanged(value):
                buffer.changes += 1
                buffer.original = restore_fp32(value.detach(), buffer.original)
            if buffer.changes > 1 or hasattr(value, _WRITTEN):
                self._widen(buffer)
                self._widened.append(buffer)

    def restore(self, module: nn.Module | None = None) -> None:
        """Widen one module's buffers, or all."""
        for buffer in [one for one in self._converted if module is None or one.module is module]:
            self._widen(buffer)

    def to_stored(self, names: Mapping[nn.Module, str]) -> dict[str, Tensor]:
        """The buffers that were widened. A resumed run would load the model's own copy of them into FP16."""
        return {
            _full_name(one, names): value.detach().clone() for one in self._widened if (value := one.value) is not None
        }

    def load(self, stored: dict[str, Tensor], names: Mapping[nn.Module, str]) -> None:
        """Put back the widened buffers that `to_stored` gave."""
        for buffer in [one for one in self._converted if _full_name(one, names) in stored]:
            self._converted.remove(buffer)
            self._widened.append(buffer)
            device = buffer.seen.device if buffer.value is None else buffer.value.device
            private.own_buffers(buffer.module)[buffer.name] = stored[_full_name(buffer, names)].to(device, copy=True)

    def _widen(self, buffer: _Converted) -> None:
        self._converted.remove(buffer)
        if buffer.value is not None and buffer.value.dtype == torch.float16:
            private.own_buffers(buffer.module)[buffer.name] = restore_fp32(buffer.value, buffer.original)


def _full_name(buffer: _Converted, names: Mapping[nn.Module, str]) -> str:
    return f"{names[buffer.module]}.{buffer.name}"
