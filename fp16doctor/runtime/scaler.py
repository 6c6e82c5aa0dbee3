"""A GradScaler with hysteresis, a floor and a ceiling."""

import copyreg
import ctypes
import dataclasses
import functools
import logging
import math
import types
import warnings
from collections.abc import Callable
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

from fp16doctor.analysis.thresholds import HOPELESS_SKIPS
from fp16doctor.records.scaling import NO_FLOOR, ScalerSettings, ScaleState
from fp16doctor.runtime.half_optimizer import HalfOptimizer
from fp16doctor.runtime.parallel import is_distributed, is_sharded_scaler, on_any_rank
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import weights_of
from fp16doctor.torch_support.trees import tensors_in

log = logging.getLogger("fp16doctor")

_KEY = "fp16doctor"
_FP16_WEIGHTS_HINT = (
    'Load the trainable weights in FP32. To keep them in FP16, use a map with "mode": "master"; in a loop of your own, '
    "also step the optimizer that precision.prepare(optimizer) returns."
)


class Watcher(Protocol):
    """Hears of each loss and of the end of each step."""

    # A 0-dim tensor for each of the step's losses: zero if that is finite, and else NaN.
    losses: list[Tensor]

    def saw_loss(self, loss: Tensor, scaled: Tensor) -> None: ...

    def end_step(self, skipped: bool, loss_failed: bool) -> bool:
        """Returns whether a skipped step had a cause other than the scale, and that is now cured."""
        ...


class Stateful(Protocol):
    """State that is saved and loaded with the scaler's."""

    def is_worth_saving(self) -> bool:
        """Whether to save `progress`. If not, the scaler's state is just that of a stock one."""
        ...

    def progress(self) -> dict[str, Any]: ...

    def resume(self, progress: dict[str, Any]) -> None: ...


class Scaler(torch.amp.GradScaler):
    """A GradScaler whose scale lives on the host and follows `ScalerSettings`. It waits for the device once a step."""

    # Saved inside this scaler's state, which every trainer already stores. These defaults are on the class,
    # for scalers that were pickled without them.
    extra_state: Stateful | None = None
    _loss_failed = False
    _skips_at_floor = 0
    # Whether `settings` come from a map, and so hold over those of a state that is loaded.
    keeps_settings = False
    # The ranks that share FSDP1's shards. None means all of them.
    process_group: Any = None

    def __init__(self, settings: ScalerSettings, device: str, enabled: bool = True) -> None:
        stock = (settings.init_scale, settings.growth_factor, settings.backoff_factor, settings.growth_interval)
        # Not `super()`: in a class from `adopted`, that would take its arguments in another order.
        torch.amp.GradScaler.__init__(self, device, *stock, enabled=enabled)
        self.settings = settings
        self.steps = self.skipped_steps = 0
        self.watcher: Watcher | None = None
        self._state = ScaleState(settings.init_scale)
        self._skips: dict[int, bool] = {}
        self._stepping = False

    def scale(self, outputs: Any) -> Any:
        scaled = super().scale(outputs)
        if self.watcher is not None and not torch.compiler.is_compiling():
            for loss, scaled_loss in zip(tensors_in(outputs), tensors_in(scaled), strict=False):
                self.watcher.saw_loss(loss, scaled_loss)
        return scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        # ShardedGradScaler's own would add up the ranks' flags, which `_unscale_grads_` has joined already.
        torch.amp.GradScaler.unscale_(self, optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        self._stepping = True
        try:
            return super().step(optimizer, *args, **kwargs)
        finally:
            self._stepping = False

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled:
            return
        self._check_scale_growth_tracker("update")
        if new_scale is None and not self._per_optimizer_states:
            raise RuntimeError("update() needs a step() or an unscale_() before it.")
        skipped = any(self._skipped(key, state) for key, state in self._per_optimizer_states.items())
        self._per_optimizer_states.clear()
        self._skips.clear()
        self.steps += 1
        self.skipped_steps += skipped
        loss_failed, self._loss_failed = self._loss_failed, False
        is_cured = self.watcher is not None and self.watcher.end_step(skipped, loss_failed)
        self._warn_if_stuck(skipped and not is_cured)
        if new_scale is not None:
            self.move_to(self._state._replace(scale=float(new_scale)))
        elif not is_cured:
            self.move_to(self.settings.advance(self._state, skipped))

    def get_scale(self) -> float:
        return self._state.scale if self._enabled else 1.0

    @property
    def state(self) -> ScaleState:
        """The scale, and the counts that move it."""
        return self._state

    def jump_to(self, scale: float) -> None:
        """Take this scale, within the settings' bounds, and count good steps from zero."""
        self.move_to(ScaleState(self.settings.clamp(scale)))

    def set_growth_factor(self, new_factor: float) -> None:
        self._configure(growth_factor=new_factor)

    def set_backoff_factor(self, new_factor: float) -> None:
        self._configure(backoff_factor=new_factor)

    def set_growth_interval(self, new_interval: int) -> None:
        self._configure(growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        ours = {
            "settings": dataclasses.asdict(self.settings),
            "overflows": self._state.overflows,
            "steps": self.steps,
            "skipped_steps": self.skipped_steps,
            "progress": self.extra_state.progress() if self.extra_state else None,
        }
        stock = super().state_dict() | {"_growth_tracker": self._state.good_steps}
        return stock | {_KEY: ours} if self.extra_state is None or self.extra_state.is_worth_saving() else stock

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A stock scaler's state loads too. The settings that a state lacks, or that a map has given, stay."""
        if not self._enabled:
            return
        ours = state_dict.get(_KEY, {})
        if self.extra_state is not None and ours.get("progress"):
            self.extra_state.resume(ours["progress"])
        super().load_state_dict(state_dict)
        stock = {key: state_dict[key] for key in ("growth_factor", "backoff_factor", "growth_interval")}
        saved = dataclasses.replace(self.settings, **ours.get("settings", {}) | stock)
        if self.keeps_settings and ours and saved != self.settings:
            log.warning("The scaler's settings in the checkpoint differ from the map's, which are used.")
        self._configure(**dataclasses.asdict(self.settings if self.keeps_settings else saved))
        self.steps, self.skipped_steps = ours.get("steps", 0), ours.get("skipped_steps", 0)
        scale = self.settings.clamp(state_dict["scale"])
        self._state = ScaleState(state_dict["scale"])
        self.move_to(ScaleState(scale, state_dict["_growth_tracker"], ours.get("overflows", 0)))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"watcher": None, "extra_state": None}

    def _warn_if_stuck(self, skipped: bool) -> None:
        """Warn if steps keep being skipped at `min_scale`, below which a stock scaler might find one that works."""
        is_at_floor = skipped and NO_FLOOR < self.settings.min_scale >= self._state.scale
        self._skips_at_floor = self._skips_at_floor + 1 if is_at_floor else 0
        if self._skips_at_floor == HOPELESS_SKIPS:
            message = f"{HOPELESS_SKIPS} steps in a row were skipped at the scaler's min_scale of {self._state.scale:g}"
            warnings.warn(f"{message}. Lower it in the map, or run `fp16doctor scan`.", stacklevel=3)

    def _configure(self, **changes: Any) -> None:
        self.settings = settings = dataclasses.replace(self.settings, **changes)
        self._growth_factor, self._backoff_factor = settings.growth_factor, settings.backoff_factor
        self._growth_interval = settings.growth_interval

    def move_to(self, state: ScaleState) -> None:
        """Take this state, with the scale rounded to FP32 as a stock scaler's is."""
        state = state._replace(scale=ctypes.c_float(state.scale).value)
        if state.scale != self._state.scale:
            self._init_scale = state.scale
            if self._scale is not None:
                self._scale.fill_(state.scale)
        self._state = state

    def _skipped(self, key: int, optimizer_state: dict[str, Any]) -> bool:
        if key not in self._skips:
            flags = list(optimizer_state["found_inf_per_device"].values())
            losses = [] if self.watcher is None else self.watcher.losses
            # One number, so that in a healthy step the host waits for the device only once.
            numbers = [*flags, *losses]
            total = functools.reduce(lambda one, other: one + other.to(one.device), numbers).item() if numbers else 0
            self._loss_failed |= math.isnan(total)
            self._skips[key] = any(flag.item() for flag in flags) if math.isnan(total) else bool(total)
        return self._skips[key]

    def _maybe_opt_step(self, optimizer: Optimizer, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return None if self._skipped(id(optimizer), optimizer_state) else optimizer.step(*args, **kwargs)

    def _unscale_grads_(self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        """Gives one flag for all devices and ranks.

        A fused optimizer is handed the sum of the flags, and skips its step only if that is exactly 1.
        """
        weights = weights_of(optimizer)
        is_sharded = is_sharded_scaler(self)
        if isinstance(optimizer, HalfOptimizer):
            flags = self._unscale(weights, torch.ones_like(inv_scale), found_inf, True)
            # Inside step() nobody else reads the gradients, so they are unscaled a piece at a time.
            optimizer.inverse_scale = inv_scale if self._stepping else None
            if not self._stepping:
                optimizer.unscale_gradients(inv_scale)
        else:
            try:
                flags = self._unscale(weights, inv_scale, found_inf, allow_fp16 or is_sharded)
            except ValueError as error:
                error.add_note(_FP16_WEIGHTS_HINT)
                raise
        if is_distributed() and (is_sharded or any(map(private.is_fsdp1_shard, weights))):
            # Each rank has checked only its own shard. FSDP2's gradients do this exchange themselves.
            return {found_inf.device: on_any_rank(_any_of(flags, found_inf), self.process_group)}
        return {found_inf.device: _any_of(flags, found_inf)} if flags or is_sharded else {}

    @torch.no_grad()
    def _unscale(self, weights: list[Tensor], inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> list[Tensor]:
        """Unscale these weights' gradients in place. Gives flags, which are set where any was not finite."""
        stock = super()._unscale_grads_

        def flags_of(holders: list[Tensor]) -> list[Tensor]:
            optimizer: Any = types.SimpleNamespace(param_groups=[{"params": holders}])
            return list(stock(optimizer, inv_scale, found_inf, allow_fp16).values())

        with private.without_modes():
            dtypes = {weight.dtype for weight in weights}
        if dtypes == {torch.float32}:
            return flags_of(weights)
        flags = flags_of([_as_real(weight) for weight in weights if not _is_bfloat16(weight.grad)])
        # CUDA's kernel takes no bfloat16. One gradient at a time is widened for it, to save memory.
        for gradient in (weight.grad for weight in weights if _is_bfloat16(weight.grad)):
            flags += flags_of([_holder_of(widened := gradient.float())])
            gradient.copy_(widened)
        return flags


def adopted(scaler: torch.amp.GradScaler, settings: ScalerSettings, enabled: bool) -> Scaler:
    """Give one of our scalers that does a stock one's work from now on.

    The two share their attributes. The stock one keeps its class, and it and its `vars()` pickle as they always did.
    """
    stock: type = type(scaler)
    keys = list(vars(scaler))
    ours: Scaler = object.__new__(_ours_over(stock))

    def stock_state() -> dict[str, Any]:
        state = ours.__getstate__() | {"_init_growth_tracker": ours.state.good_steps}
        return {key: state[key] for key in keys}

    ours.__dict__ = scaler.__dict__ = _SharedAttributes(vars(scaler), stock_state)
    Scaler.__init__(ours, settings, private.device_of(scaler), enabled)

    def reduced(protocol: int) -> tuple[Any, ...]:
        return copyreg.__newobj__, (stock,), stock_state()  # type: ignore[attr-defined]

    methods = (name for name, member in vars(Scaler).items() if callable(member) and not name.startswith("__"))
    vars(scaler).update({name: getattr(ours, name) for name in methods}, __reduce_ex__=reduced)
    return ours


class _SharedAttributes(dict[str, Any]):
    """The `__dict__` of an adopted scaler. It is pickled and copied as the plain dict that `stock_state` gives."""

    def __init__(self, attributes: dict[str, Any], stock_state: Callable[[], dict[str, Any]]) -> None:
        super().__init__(attributes)
        self._stock_state = stock_state

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (self._stock_state(),)


@functools.cache
def _ours_over(stock: type) -> type[Scaler]:
    return Scaler if stock is torch.amp.GradScaler else type(stock.__name__, (Scaler, stock), {})


def _any_of(flags: list[Tensor], zero: Tensor) -> Tensor:
    """One flag, on the device of `zero`, that is 1 if any of these is set."""
    if len(flags) == 1:
        return flags[0].to(zero.device)
    return sum((flag.to(zero.device) for flag in flags), zero).clamp(max=1)


def _is_bfloat16(gradient: Tensor | None) -> TypeGuard[Tensor]:
    return gradient is not None and gradient.dtype == torch.bfloat16


def _as_real(weight: Tensor) -> Tensor:
    """The weight, or a holder of its complex gradient as real pairs, since the kernel that unscales takes no others."""
    if not weight.is_complex() or weight.grad is None:
        return weight
    weight.grad = weight.grad.resolve_conj()
    return _holder_of(torch.view_as_real(weight.grad))


def _holder_of(gradient: Tensor) -> Tensor:
    """A tensor whose `grad` this is."""
    holder = gradient.detach()
    holder.grad = gradient
    return holder
