"""`Trainer(plugins=[PrecisionPlugin("precision_map.json")])`."""

from typing import Any

from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import Optimizer

from fp16doctor.errors import InputError, suggestion
from fp16doctor.runtime.precision import MapSource, Precision, apply

__all__ = ["PrecisionPlugin"]


class PrecisionPlugin(MixedPrecision):
    """`root` names the submodule that the map was made for. `options` are those of `fp16doctor.apply`."""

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
        return model, [self.runtime.prepare(each) if self.runtime else each for each in optimizers], lr_schedulers

    def autocast_context_manager(self) -> Any:
        return self.runtime.autocast() if self.runtime else super().autocast_context_manager()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A run that was switched off saved nothing.
        if state_dict:
            super().load_state_dict(state_dict)
