"""The Precision of a whole script, whose models turn up one at a time."""

import contextlib
import dataclasses
import functools
import logging
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.errors import InputError
from fp16doctor.formats import FORMATS
from fp16doctor.identity import IdentityDict
from fp16doctor.loop.models import as_one_model
from fp16doctor.records.precision_map import LOSS, PrecisionMap
from fp16doctor.records.scaling import ScalerSettings
from fp16doctor.runtime import regions, roles
from fp16doctor.runtime.catch.promotion import Promotion
from fp16doctor.runtime.catch.responder import Policy
from fp16doctor.runtime.catch.watcher import StepWatcher
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.runtime.hardware import main_device
from fp16doctor.runtime.names import named_modules_for, names_for
from fp16doctor.runtime.precision import Precision
from fp16doctor.runtime.scaler import Scaler, adopted
from fp16doctor.runtime.trainer_autocast import accelerates_autocast_removed

log = logging.getLogger("fp16doctor")

# As `apply` has it.
_PATIENCE = 10
# The fields of a map that go by module name.
_BY_NAME = ("modules", "rescale", "reasons")


@dataclasses.dataclass
class _Part:
    """One model's share of the map, under its bare names."""

    prefix: str
    map: PrecisionMap
    # By these the part is known once its model has been let go.
    model: "weakref.ref[nn.Module]"
    layout: list[tuple[str, torch.Size | None]]
    cls: type
    module_names: set[str]
    is_trainable: bool


class ScriptPrecision(Precision):
    """What `apply` returns, for all the models of a training step. Others, such as an EMA, follow its map.

    With `on_promote`, which is called after each promotion, catch is on.
    """

    def __init__(self, given: PrecisionMap | None, on_promote: Callable[[], None] | None = None) -> None:
        def promoted(_: object) -> None:
            self._update_followers()
            if on_promote is not None:
                on_promote()

        super().__init__(None, given, on_promote and Policy("promote", _PATIENCE, promoted), False)
        self.given, self.catches, self.has_scaler = given or PrecisionMap(), on_promote is not None, False
        # The scaler that steps unless one of the script's does, which `has_scaler` then says.
        self.own_scaler = self._scaler
        self._parts: IdentityDict[nn.Module, _Part] = IdentityDict()
        # Each follower's prefix.
        self._followers = WeakIdKeyDictionary()
        self.followers_patches = contextlib.ExitStack()
        self._has_fp16_model = False
        # The parts of the models that have been let go.
        self._idle: list[_Part] = []
        # The parts that the given map has entries for, by prefix, whether or not their models train.
        self._named: dict[str, _Part] = {}
        self.scalers = [self._scaler]
        self._used: set[str] = set()
        # By device type. A new one for each call would make compiled code recompile.
        self._entries: dict[str, roles.Entry] = {}

    @property
    def has_models(self) -> bool:
        """Whether any model has been part of a training step."""
        return bool(self._parts or self._idle)

    @property
    def holds_models(self) -> bool:
        """Whether any model has been added since `let_go`."""
        return bool(self._parts)

    @property
    def is_in_a_step(self) -> bool:
        """Whether catch is gathering evidence on a step that the scaler has yet to end."""
        return self._catcher is not None and self._catcher.is_in_a_step

    @property
    def map(self) -> PrecisionMap:
        """The map in force, with what catch has added. Names are bare unless several models train or have entries."""
        self._read_back()
        if not (parts := {part.prefix: part for part in (*self._idle, *self._parts.values())}):
            return self.given
        return self._joined(
            [part for part in (self._named | parts).values() if _entries(part.map) or part.is_trainable]
        )

    @property
    def promotions(self) -> list[Promotion]:
        """What catch has moved to FP32, in order."""
        return self._progress.promotions

    def joined_with(self, other: PrecisionMap) -> PrecisionMap:
        """`map`, with those entries of `other` that it lacks: all the given ones, and any others that fit a model."""
        now = self.map
        parts = [*self._idle, *self._parts.values()]
        models = [model for part in parts if (model := part.model()) is not None]

        def fits(name: str) -> bool:
            alone = PrecisionMap(modules={name: "fp16"})
            is_known = name == LOSS or name[:1].isupper() or any(name in part.module_names for part in parts)
            return is_known or any(_fits(model, alone) for model in models)

        unused = self.unused_entries()
        kept = [
            _renamed(self.given, lambda name: name if name in unused else None),
            _renamed(other, lambda name: name if fits(name) else None),
        ]
        return dataclasses.replace(_with_entries(now, kept), loss="fp32" if other.loss == "fp32" else now.loss)

    def block_on(self, device: str) -> contextlib.AbstractContextManager[Any]:
        """What stands in for one of the script's FP16 blocks, also before any model is known."""
        if self._enforcement is not None:
            return self.autocast()
        if self.given.loss == "fp32":
            return regions.fp32_loss_region(device)
        return torch.autocast(device, FORMATS[self.given.dtype].dtype)

    def is_named_from(self, holder: nn.Module, network: nn.Module) -> bool:
        """Whether the map names the network's modules as the holder does, as `encoder.head` in place of `head`."""
        if any(entry.partition(".")[0] == type(holder).__name__ for entry in _entries(self.given)):
            return True
        return _fits(holder, self.given) and not _fits(network, self.given)

    def trains(self, model: nn.Module) -> bool:
        """Whether the model has been added to the training step."""
        return model in self._parts

    def add(self, model: nn.Module, prefix: str) -> None:
        """Take in a model of the training step."""
        self._read_back()
        self._followers.pop(model, None)
        part = self._parts[model] = self._part_for(model, prefix)
        self._idle = [one for one in self._idle if one.prefix != part.prefix]
        self._renew()

    def let_go(self) -> None:
        """Keep none of the step's models alive. They keep to the map, and are added again if they train again."""
        self._read_back()
        shared, parts, self._parts = self._shared, self._parts, IdentityDict()
        reasons = self.given.reasons | {name: text for name, text in shared.reasons.items() if name == LOSS}
        self.given = dataclasses.replace(self.given, loss=shared.loss, reasons=reasons)
        self._undo.close()
        self._enforcement = self._catcher = None
        for scaler in self.scalers:
            scaler.watcher = StepWatcher(scaler, None)
        self._idle += parts.values()
        self._followers.update((model, part.prefix) for model, part in parts.items())
        self._update_followers()

    def forget_follower(self, model: nn.Module) -> None:
        """Have the next `follow` look at the model's layers again."""
        self._followers.pop(model, None)

    def has_a_model_in_training(self) -> bool:
        """Whether some follower is in training mode and has weights that need gradients."""
        return any(model.training and is_trainable(model) for model in self._followers)

    def owns(self, weights: set[int]) -> bool:
        """Whether any of these is the `id` of a weight of a model that is under the map."""
        return any(id(one) in weights for model in (*self._parts, *self._followers) for one in model.parameters())

    def follow(self, model: nn.Module, prefix: str) -> None:
        """Have a model that does not train keep to the map."""
        if model not in self._followers:
            is_fp16 = any(weight.dtype == torch.float16 for weight in model.parameters())
            if self._has_fp16_model and not is_fp16 and self.given.mode == "inference" and not _entries(self.given):
                # A pipeline that halves its other models has left this one in FP32 on purpose.
                return
            self._followers[model], self._has_fp16_model = prefix, self._has_fp16_model or is_fp16
            self._update_followers()

    @contextlib.contextmanager
    def in_place_of_accelerates(self, model: nn.Module) -> Iterator[None]:
        """For one call, give the model our block in place of Accelerate's, which the root's own entry cannot reach.

        Between calls the model is as Accelerate left it, so copying and unwrapping it work as they always did.
        """
        device = main_device(model.parameters()).type
        roles.set_entry(model, self._entries.setdefault(device, roles.Entry(functools.partial(self.block_on, device))))
        try:
            with accelerates_autocast_removed(model):
                yield
        finally:
            roles.set_entry(model, None)

    def take_over(self, scaler: Any, settings: ScalerSettings) -> Scaler:
        """Have one of our scalers, whose state carries the map, work for a GradScaler that the script holds."""
        ours = adopted(scaler, settings, self.given.scales_loss)
        self.scalers.append(ours)
        ours.extra_state, ours.watcher = self._saved, StepWatcher(ours, None)
        return ours

    def step_with(self, scaler: Scaler) -> None:
        """Make this the scaler whose steps catch counts."""
        self._read_back()
        self._scaler.watcher = None
        self._scaler, self.has_scaler = scaler, scaler is not self.own_scaler
        self._renew()

    def check_entries(self) -> None:
        """Raises InputError if the map fits none of the models so far, unless it may be for one that is yet to come."""
        entries = _entries(self.given)
        may_be_prefixed = all(name[:1].isupper() for name in entries)
        if entries and self._parts and not self._used and not may_be_prefixed:
            names_for(max(self._parts, key=is_trainable), entries)

    def unused_entries(self) -> list[str]:
        """The entries of the given map that no model has matched so far."""
        return [entry for entry in _entries(self.given) if entry not in self._used]

    def _renew(self) -> None:
        if self._parts:
            root = as_one_model({part.prefix: model for model, part in self._parts.items()})
            self._enforce(root, self._joined(list(self._parts.values())))

    def _has_state_to_save(self) -> bool:
        """Whether anything is in FP32. If not, the script's checkpoint is the one that it would write by itself."""
        now = self.map
        return bool(_entries(now)) or now.loss == "fp32"

    def _resume_map(self, saved: PrecisionMap) -> None:
        """Join the saved promotions to the given map, since a script loads its scaler before it calls its models."""
        self._read_back()
        self.given = self._resumed(self.given, saved)
        earlier, self._parts, self._idle = self._parts, IdentityDict(), []
        for model, part in earlier.items():
            self._parts[model] = self._part_for(model, part.prefix)
        self._renew()

    def _update_followers(self) -> None:
        self._read_back()
        for model, prefix in list(self._followers.items()):
            own = dataclasses.replace(self._part_for(model, prefix).map, loss=self._shared.loss)
            # A map for inference would halve a model that it was not made for.
            if own.mode != "inference" or _entries(own) or not _entries(self.given):
                # The roles stay on the modules, so nothing here keeps the model alive.
                self.followers_patches.push(Enforcement(model, own).patches)

    @property
    def _shared(self) -> PrecisionMap:
        """The map's settings that belong to no model, such as the precision of the loss code."""
        now = self.given if self._enforcement is None else self._enforcement.map
        return dataclasses.replace(now, loss="fp32") if self.given.loss == "fp32" else now

    def _part_for(self, model: nn.Module, prefix: str) -> _Part:
        """Find a model's share of the map: its own entries, or those of a model that it copies, or the bare ones."""
        layout, own = _layout(model), _under(prefix, self.given)
        names = {name for name, _ in names_for(model)}
        part = _Part(prefix, own, weakref.ref(model), layout, type(model), names, is_trainable(model))
        twins = [other for other in (*self._parts.values(), *self._idle) if other.layout == layout]
        if (same := next((other for other in self._idle if other.model() is model), None)) is not None:
            if _fits(model, same.map):
                return dataclasses.replace(same, layout=layout)
            log.warning("%s has been changed, and the map's entries no longer fit it.", prefix)
        if _entries(own):
            named_modules_for(model, own)
            self._used |= set(_entries(_prefixed(prefix, own)))
            self._named[prefix] = part
            return part
        if (gone := next((other for other in twins if other.model() is None), None)) is not None:
            # As the next fold of a cross-validation does, it takes the other's place.
            return dataclasses.replace(part, prefix=gone.prefix, map=gone.map)
        if (twin := next((other for other in twins if _entries(other.map)), None)) is not None:
            return dataclasses.replace(part, map=twin.map)
        if not _fits(model, self.given):
            return dataclasses.replace(part, map=self._of_networks_within(model, own))
        self._used |= set(_entries(self.given))
        return dataclasses.replace(part, map=_under(None, self.given))

    def _of_networks_within(self, wrapper: nn.Module, empty: PrecisionMap) -> PrecisionMap:
        """The entries of each known network, or copy of one, that a module holds, as an EMA or an ensemble does."""
        known = [part for part in (*self._parts.values(), *self._idle) if _entries(part.map)]
        found = [
            _prefixed(name, part.map)
            for name, module in names_for(wrapper)
            for part in known
            if type(module) is part.cls and _layout(module) == part.layout
        ]
        return _with_entries(empty, found)

    def _read_back(self) -> None:
        """Take in what catch has added since the parts were last joined."""
        if self._enforcement is not None:
            for part in self._parts.values():
                part.map = _under(part.prefix if len(self._parts) > 1 else None, self._enforcement.map)

    def _joined(self, parts: list[_Part]) -> PrecisionMap:
        shares = [_renamed(self._shared, lambda name: name if name == LOSS else None)]
        shares += [_prefixed(part.prefix if len(parts) > 1 else None, part.map) for part in parts]
        fields: dict[str, Any] = {
            key: dict(ChainMap(*(getattr(share, key) for share in reversed(shares)))) for key in _BY_NAME
        }
        return dataclasses.replace(self._shared, **fields)


def is_trainable(model: nn.Module) -> bool:
    """Whether any of the model's weights needs a gradient."""
    return any(weight.requires_grad for weight in model.parameters())


def _fits(model: nn.Module, precision_map: PrecisionMap) -> bool:
    try:
        named_modules_for(model, precision_map)
    except InputError:
        return False
    return True


def _entries(precision_map: PrecisionMap) -> dict[str, str]:
    return dict.fromkeys(precision_map.rescale, "fp16") | precision_map.modules


def _with_entries(precision_map: PrecisionMap, others: list[PrecisionMap]) -> PrecisionMap:
    """The map, with those entries of the others that it lacks."""
    tables = {key: ChainMap(*(getattr(one, key) for one in (precision_map, *others))) for key in _BY_NAME}
    fields: dict[str, Any] = {key: dict(table) for key, table in tables.items()}
    return dataclasses.replace(precision_map, **fields)


def _renamed(precision_map: PrecisionMap, rename: Callable[[str], str | None]) -> PrecisionMap:
    """The map with each entry renamed. One whose new name is None is left out."""
    fields: dict[str, Any] = {
        key: {new: value for name, value in getattr(precision_map, key).items() if (new := rename(name)) is not None}
        for key in _BY_NAME
    }
    return dataclasses.replace(precision_map, **fields)


def _under(prefix: str | None, precision_map: PrecisionMap) -> PrecisionMap:
    """The entries beneath a model's prefix, under their bare names. With None, all but that of the loss code."""
    if prefix is None:
        return _renamed(precision_map, lambda name: None if name == LOSS else name)
    return _renamed(precision_map, lambda name: name.partition(".")[2] if name.partition(".")[0] == prefix else None)


def _prefixed(prefix: str | None, precision_map: PrecisionMap) -> PrecisionMap:
    return _renamed(precision_map, lambda name: ".".join(filter(None, (prefix, name))))


def _layout(model: nn.Module) -> list[tuple[str, torch.Size | None]]:
    """The names and shapes of a model's weights, by which a copy of it is known."""
    return [(name, None if nn.parameter.is_lazy(weight) else weight.shape) for name, weight in model.named_parameters()]
