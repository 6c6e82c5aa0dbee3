"""Tracks which module is running, so that an op can be given its module and line."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from fp16doctor.identity import IdentityDict
from fp16doctor.recording.replicas import original_of
from fp16doctor.records.profile import Site
from fp16doctor.torch_support import frames

Listener = Callable[[str, nn.Module, Any], None]


class ModuleTracker:
    """Follows calls to the modules in `names`. Its hooks are global, so the model itself is never touched."""

    def __init__(self, names: MutableMapping[nn.Module, str] | None = None) -> None:
        """`names` must compare its keys by identity. Without it, an op is given its line alone."""
        self.names = IdentityDict[nn.Module, str]() if names is None else names
        # In order of first call.
        self.called: dict[str, None] = {}
        self._stack: list[nn.Module] = []
        self._listeners: Sequence[Listener] = ()

    @contextlib.contextmanager
    def tracking(self, *listeners: Listener) -> Iterator[None]:
        """Track calls inside the block. Each listener is given the name, the module and the output of every call."""
        self._listeners = listeners
        try:
            with (
                register_module_forward_pre_hook(self.enter),
                register_module_forward_hook(self.leave, always_call=True),
            ):
                yield
        finally:
            self._stack.clear()
            self._listeners = ()

    @property
    def current(self) -> str | None:
        return self.names[self._stack[-1]] if self._stack else None

    @property
    def depth(self) -> int:
        return len(self._stack)

    def parameter_ids(self) -> dict[str, list[int]]:
        """The `id` of the own parameters of the modules of each name, which is how facts refer to them."""
        ids: dict[str, list[int]] = {}
        for module, name in self.names.items():
            ids.setdefault(name, []).extend(map(id, module.parameters(recurse=False)))
        return ids

    def outermost(self) -> dict[str, nn.Module]:
        """One module for each name. An adapter layer shares its name with its parts, and a PEFT model with its base."""
        modules: dict[str, nn.Module] = {}
        for module, name in self.names.items():
            modules.setdefault(name, module)
        return modules

    def site(self, op: str | None) -> Site:
        """Where the running op is. A cast that a map makes on entering a module belongs to that module."""
        entered = frames.module_being_entered() if op == "_to_copy" else None
        module = self.names.get(original_of(entered), self.current) if isinstance(entered, nn.Module) else self.current
        return Site(op, module, *frames.calling_line())

    def site_of(self, error: BaseException, op: str | None) -> Site:
        """Where an exception was raised, read from its traceback."""
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
                  if frame.f_code.co_name == "_call_impl")  # fmt: skip
        modules = (original_of(owner) for owner in owners if isinstance(owner, nn.Module))
        running = [self.names[module] for module in modules if module in self.names]
        return Site(op, running[-1] if running else None, *frames.raising_line(error))

    def enter(self, module: nn.Module, args: Any) -> None:
        if (module := original_of(module)) in self.names:
            self._stack.append(module)
            self.called[self.names[module]] = None

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._stack and self._stack[-1] is (module := original_of(module)):
            for listener in self._listeners:
                listener(self.names[module], module, output)
            self._stack.pop()
