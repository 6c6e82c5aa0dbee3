"""Applies a precision map under Lightning: `Trainer(plugins=[PrecisionPlugin("precision_map.json")])`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import Optimizer

from fp16doctor.errors import InputError, suggestion
from fp16doctor.runtime.precision import MapSource, Precision, apply, without_weight_cache

__all__ = ["PrecisionPlugin"]


class PrecisionPlugin(MixedPrecision):
    """A precision plugin that trains under a precision map. Use it in place of `precision="16-mixed"`.

    Args:
        precision_map: A map, its file, or a result of `tune`.
        root: The name of the submodule that the map was made for. The default is the LightningModule itself.
        options: Those of `fp16doctor.apply`, such as `catch`.
    """

    def __init__(self, precision_map: MapSource = None, *, root: str = "", **options: Any) -> None:
        super().__init__("16-mixed", "cpu")
        # What `apply` returned, once the trainer has set the model up.
        self.runtime: Precision | None = None
        self._map, self._root, self._options = precision_map, root, options
        self._model: nn.Module | None = None

    def convert_module(self, module: nn.Module) -> nn.Module:
        modules = dict(module.named_modules())
        if self._root not in modules:
            raise InputError(f"The LightningModule has no submodule {self._root!r}.{suggestion(self._root, modules)}")
        # Validating or testing sets the same model up again.
        if modules[self._root] is not self._model:
            self._model = modules[self._root]
            self.runtime = apply(self._model, self._map, **self._options)
            self.scaler = self.runtime.scaler
        return module

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        return (
            model,
            [self.runtime.prepare(optimizer) if self.runtime else optimizer for optimizer in optimizers],
            lr_schedulers,
        )

    @contextlib.contextmanager
    def autocast_context_manager(self) -> Iterator[None]:  # type: ignore[override]
        # No weight cache: the block spans a whole `training_step`, in which manual optimization changes the weights.
        with without_weight_cache(), self.runtime.autocast() if self.runtime else super().autocast_context_manager():
            yield

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A disabled scaler saves an empty state, which an enabled one refuses to load.
        if state_dict:
            super().load_state_dict(state_dict)
