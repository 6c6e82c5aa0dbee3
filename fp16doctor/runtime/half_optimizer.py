"""Steps a stock optimizer in FP32 on behalf of FP16 weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fp16doctor.errors import InputError
from fp16doctor.formats import FP16
from fp16doctor.runtime.half_weights import HalfWeights
from fp16doctor.runtime.weight_settings import overrides_following
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import restore_fp32, weights_of

# How many weights are widened at once: 16 MB of FP32, or one larger tensor.
_PIECE = 2**22
_EXPONENT_BITS = 0x7F800000
_KEY = "fp16doctor"


def round_stochastically(values: Tensor, generator: torch.Generator) -> Tensor:
    """Round to an FP16 neighbour, the nearer one more often, so that on average nothing is lost."""
    power_of_two = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    gap = power_of_two.mul_(FP16.spacing).clamp_(min=FP16.smallest_subnormal)
    steps = values / gap
    lower = steps.floor()
    chance = torch.rand(values.shape, generator=generator, device=values.device)
    return lower.add_(chance < steps.sub_(lower)).mul_(gap)


class HalfOptimizer(Optimizer):
    """Shares the groups and the state of `inner`, so schedulers and clipping see the model's own parameters.

    `masters` holds the FP32 copies. With None there are none, and updates are rounded stochastically.
    """

    def __init__(self, inner: Optimizer, masters: dict[Tensor, Tensor] | None) -> None:
        if isinstance(inner, (torch.optim.LBFGS, HalfOptimizer)) or type(inner).__name__ == "ZeroRedundancyOptimizer":
            raise InputError(f"prepare() cannot take a {type(inner).__name__}.")
        if any(
            getattr(value, "dtype", None) == torch.float16 for state in inner.state.values() for value in state.values()
        ):
            raise InputError(
                "This optimizer's state is FP16 already. Call prepare() before loading a state or stepping."
            )
        self.inner = inner
        # Set by the scaler while the gradients are still scaled.
        self.inverse_scale: Tensor | None = None
        self._masters = masters
        self._steps = 0

    def __getattr__(self, name: str) -> Any:
        if name in ("inner", "_step_supports_amp_scaling"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self._weights():
            # DDP expects the next gradient in the weight's own dtype.
            if not set_to_none and weight.grad is not None and weight.grad.dtype != weight.dtype:
                weight.grad = torch.zeros_like(weight)
        self.inner.zero_grad(set_to_none)

    def unscale_gradients(self, inverse_scale: Tensor) -> None:
        """Unscale each gradient into a dtype in which it cannot flush: FP32 with masters, and else bfloat16."""
        for weight in self._weights():
            if weight.grad is not None:
                unscaled = _widened_copy(weight.grad) * inverse_scale.to(weight.device)
                saves_memory = self._masters is None and weight.dtype == torch.float16
                # Through `.data`, as `grad` itself takes only the weight's dtype. The old object may be DDP's own.
                weight.grad = weight.grad.detach()
                weight.grad.data = unscaled.bfloat16() if saves_memory else unscaled

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise InputError("An optimizer from prepare() takes no closure.")
        with private.step_hooks_around(self.inner, self):
            self._step_in_pieces()

    def _step_in_pieces(self) -> None:
        self._steps += 1
        generators: dict[torch.device, torch.Generator] = {}
        for piece in self._pieces():
            widened = {weight: self._widened(weight) for weight in piece}
            gradients = [_widened_copy(weight.grad) for weight in piece if weight.grad is not None]
            if self.inverse_scale is not None:
                private.multiply_all(gradients, self.inverse_scale)
            with overrides_following(self.inner, widened), self._standing_in(widened, gradients):
                self.inner.step()
            for weight in piece:
                # An FP32 weight shares its stand-in's memory, unless the optimizer rebinds that, as bitsandbytes does.
                if weight.dtype != torch.float16 and widened[weight].data_ptr() != weight.data_ptr():
                    weight.copy_(widened[weight])
            halves = [weight for weight in piece if weight.dtype == torch.float16]
            private.copy_all(halves, [self._rounded(widened[weight], generators) for weight in halves])
        self.inverse_scale = None

    def state_dict(self) -> dict[str, Any]:
        weights = [] if self._masters is None else self._weights()
        positions = [at for at, weight in enumerate(weights) if weight.dtype == torch.float16]
        masters = [self._widened(weights[at]) for at in positions]
        return self.inner.state_dict() | {_KEY: {"steps": self._steps, "masters": masters, "positions": positions}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict.get(_KEY, {"steps": 0, "masters": []})
        weights = self._weights()
        owners = _owners_of(saved, weights) if saved["masters"] else []
        # Torch casts loaded state to each parameter's dtype, which would round it to FP16.
        with self._standing_in({weight: _widened_copy(weight.new_empty(0)) for weight in weights}, []):
            self.inner.load_state_dict({key: value for key, value in state_dict.items() if key != _KEY})
        self._steps = saved["steps"]
        for weight, master in zip(owners, saved["masters"], strict=True):
            if weight.dtype != torch.float16:
                # The model's own state has only its rounding.
                rounded = weight.detach().half()
                weight.data.copy_(torch.where(rounded == weight, restore_fp32(rounded, master), weight.detach()))
            elif self._masters is not None:
                self._masters[weight] = master.to(weight.device, copy=True)

    def _weights(self) -> list[Tensor]:
        return weights_of(self.inner)

    def _pieces(self) -> Iterator[list[Tensor]]:
        piece: list[Tensor] = []
        size = 0
        for weight in self._weights():
            if weight.grad is None:
                continue
            if piece and self._masters is None and size + weight.numel() > _PIECE:
                yield piece
                piece, size = [], 0
            piece.append(weight)
            size += weight.numel()
        yield piece

    def _widened(self, weight: Tensor) -> Tensor:
        if weight.dtype != torch.float16:
            return weight.detach()
        if self._masters is None:
            return weight.detach().float()
        # Clipping, pruning or a checkpoint may have written to the weight, and through `.data` that leaves no mark.
        self._masters[weight] = restore_fp32(weight.detach(), self._masters.get(weight))
        return self._masters[weight]

    def _rounded(self, values: Tensor, generators: dict[torch.device, torch.Generator]) -> Tensor:
        if self._masters is not None:
            return values
        if values.device not in generators:
            # Seeded by the step, so that DDP's replicas stay equal and a resumed run repeats.
            generators[values.device] = torch.Generator(values.device).manual_seed(self._steps)
        return round_stochastically(values, generators[values.device])

    @contextlib.contextmanager
    def _standing_in(self, stand_ins: dict[Tensor, Tensor], gradients: list[Tensor]) -> Iterator[None]:
        """Let the inner optimizer see only these FP32 tensors, each with the state of its weight."""
        inner = self.inner
        members = [group["params"] for group in inner.param_groups]
        for group in inner.param_groups:
            group["params"] = [stand_ins[weight] for weight in group["params"] if weight in stand_ins]
        for stand_in, gradient in zip(stand_ins.values(), gradients, strict=False):
            stand_in.grad = gradient
        _rekey(inner.state, stand_ins)
        try:
            yield
        finally:
            _rekey(inner.state, {stand_in: weight for weight, stand_in in stand_ins.items()})
            for stand_in in stand_ins.values():
                stand_in.grad = None
            for group, weights in zip(inner.param_groups, members, strict=True):
                group["params"] = weights


def prepared(optimizer: Optimizer, weights: HalfWeights | None, mode: str) -> Optimizer:
    """The optimizer to step in this mode: a HalfOptimizer around it if the weights are FP16, and else itself."""
    if mode == "inference":
        raise InputError("This map is for inference. To train, tune in another mode.")
    # A trainer may set the same optimizer up twice.
    if weights is None or isinstance(optimizer, HalfOptimizer):
        return optimizer
    if mode == "master":
        return HalfOptimizer(optimizer, weights.originals)
    weights.originals.clear()
    return HalfOptimizer(optimizer, None)


def _widened_copy(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _owners_of(saved: dict[str, Any], weights: list[Tensor]) -> list[Tensor]:
    """The weight that each saved master belongs to. A promotion since may have left some of them in FP32."""
    masters, halves = saved["masters"], [weight for weight in weights if weight.dtype == torch.float16]
    if "positions" in saved:
        owners = [weights[at] for at in saved["positions"] if at < len(weights)]
    elif len(masters) == len(halves):
        owners = halves
    else:
        # An earlier release saved no positions. The masters are in the weights' order, and round to the same values.
        remaining = iter(weights)
        found = (next((weight for weight in remaining if _could_own(weight, master)), None) for master in masters)
        owners = [weight for weight in found if weight is not None]
    if [master.shape for master in masters] != [weight.shape for weight in owners]:
        raise InputError("This optimizer state was saved for another model. Load the model's own state first.")
    return owners


def _could_own(weight: Tensor, master: Tensor) -> bool:
    return weight.dtype == torch.float16 or torch.equal(weight.half(), master.to(weight.device, torch.float16))


def _rekey(state: dict[Tensor, Any], new_keys: dict[Tensor, Tensor]) -> None:
    for old, new in new_keys.items():
        if old in state:
            state[new] = state.pop(old)
