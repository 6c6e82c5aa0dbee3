"""Keeps one map in force on all of a script's models, which turn up one at a time."""

import contextlib
import dataclasses
import weakref
from collections import ChainMap
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fp16doctor.errors import InputError
from fp16doctor.formats import FORMATS
from fp16doctor.identity import IdentityDict
from fp16doctor.loop.models import as_one_model
from fp16doctor.records.map_file import as_map
from fp16doctor.records.precision_map import LOSS, PrecisionMap
from fp16doctor.runtime import regions
from fp16doctor.runtime.catch.responder import Policy
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.runtime.names import named_modules_for, names_for
from fp16doctor.runtime.precision import Precision, autocast_every_call, continued
from fp16doctor.runtime.scaler import Scaler

# As `apply` has it.
_PATIENCE = 10


# The fields of a map that go by module name.
_BY_NAME = ("modules", "rescale", "reasons")


@dataclasses.dataclass
class _Part:
    """One model's share of the map, under its bare names."""

    prefix: str
    map: PrecisionMap


class Governor:
    """The models of the training step share one Precision, made anew as each joins. Others, such as an EMA, follow."""

    def __init__(self, given: PrecisionMap, catch: bool, on_change: Callable[[], None]) -> None:
        self.given, self.catch = given, catch
        self.scaler: Scaler | None = None
        self.precision: Precision | None = None
        self._on_change = on_change
        self._parts: IdentityDict[nn.Module, _Part] = IdentityDict()
        self._followers: list[tuple[weakref.ref[nn.Module], str]] = []
        self._under_a_trainer: list[nn.Module] = []
        self._used: set[str] = set()
        # The parts that `precision` was made from.
        self._joined_parts: list[_Part] = []

    @property
    def map(self) -> PrecisionMap:
        """With what catch has added. Names are bare unless several models train or have entries."""
        if self.precision is None:
            return self.given
        self._read_back()
        parts = [part for model, part in self._parts.items() if _entries(part.map) or is_trainable(model)]
        return self._joined(parts, self.precision.map)

    def autocast(self, device: str) -> contextlib.AbstractContextManager[Any]:
        """What stands in for one of the script's FP16 blocks."""
        if self.precision is not None:
            return self.precision.autocast()
        return (
            regions.fp32_loss_region(device)
            if self.given.loss == "fp32"
            else torch.autocast(device, FORMATS[self.given.dtype].dtype)
        )

    def governs(self, model: nn.Module) -> bool:
        return model in self._parts

    def govern(self, model: nn.Module, prefix: str) -> None:
        self._read_back()
        self._followers = [pair for pair in self._followers if pair[0]() is not model]
        self._parts[model] = self._part_for(model, prefix)
        self.renew()

    def follow(self, model: nn.Module, prefix: str) -> None:
        self._followers.append((weakref.ref(model), prefix))
        self._update_followers()

    def open_a_block_for_each_call(self, model: nn.Module) -> None:
        if not any(model is other for other in self._under_a_trainer):
            self._under_a_trainer.append(model)
        if self.precision is not None:
            autocast_every_call(self.precision, model)

    def renew(self) -> None:
        if not self._parts:
            return
        self._read_back()
        root = as_one_model(
            list(self._parts), IdentityDict((model, part.prefix) for model, part in self._parts.items())
        )
        wanted = self._joined(list(self._parts.values()), self.precision.map if self.precision else self.given)
        wanted = dataclasses.replace(wanted, loss="fp32") if self.given.loss == "fp32" else wanted
        policy = Policy("promote", _PATIENCE, lambda _: self._changed()) if self.catch else None
        self._joined_parts = list(self._parts.values())
        self.precision = continued(self.precision, root, wanted, policy, self.scaler)
        if self.scaler is not None:
            self.scaler.extra_state = self
        for model in self._under_a_trainer:
            autocast_every_call(self.precision, model)

    def check_entries(self) -> None:
        """Raises InputError if the map fits none of the models so far, unless it may be for one that is yet to come."""
        entries = _entries(self.given)
        may_be_prefixed = all(name[:1].isupper() for name in entries)
        if entries and not self._used and not may_be_prefixed:
            names_for(max(self._parts, key=is_trainable), entries)

    def progress(self) -> dict[str, Any]:
        return {"map": self.map.to_dict(), "catch": None}

    def resume(self, progress: dict[str, Any]) -> None:
        """A script loads its scaler's state before it calls its models, so promotions join the map that was given."""
        saved, given = as_map(progress["map"]), self.given
        loss = "fp32" if "fp32" in (saved.loss, given.loss) else "fp16"
        self._read_back()
        self.given = dataclasses.replace(
            given, loss=loss, modules=given.modules | saved.modules, reasons=given.reasons | saved.reasons
        )
        earlier, self._parts, self._joined_parts = self._parts, IdentityDict(), []
        for model, part in earlier.items():
            self._parts[model] = self._part_for(model, part.prefix)
        self.renew()

    def unused_entries(self) -> list[str]:
        return [entry for entry in _entries(self.given) if entry not in self._used]

    def close(self) -> None:
        if self.precision is not None:
            self.precision.remove()

    def _changed(self) -> None:
        self._update_followers()
        self._on_change()

    def _update_followers(self) -> None:
        self._read_back()
        self._followers = [pair for pair in self._followers if pair[0]() is not None]
        loss = (self.precision.map if self.precision else self.given).loss
        for reference, prefix in self._followers:
            if (model := reference()) is not None:
                own = dataclasses.replace(self._part_for(model, prefix).map, loss=loss)
                # A map for inference would halve a model that it was not made for.
                if own.mode != "inference" or _entries(own) or not _entries(self.given):
                    # The roles stay on the modules, so nothing here keeps the model alive.
                    Enforcement(model, own)

    def _part_for(self, model: nn.Module, prefix: str) -> _Part:
        """Its own entries; or else those of a model that it is a copy of; or else the bare ones, if they all fit."""
        own = _under(prefix, self.given)
        if _entries(own):
            named_modules_for(model, own)
            self._used |= set(_entries(_prefixed(prefix, own)))
            return _Part(prefix, own)
        for other, part in self._parts.items():
            if _entries(part.map) and _layout(other) == _layout(model):
                return _Part(prefix, part.map)
        try:
            named_modules_for(model, self.given)
        except InputError:
            return _Part(prefix, own)
        self._used |= set(_entries(self.given))
        return _Part(prefix, _under(None, self.given))

    def _read_back(self) -> None:
        """Take in what catch has added since the parts were last joined."""
        if self.precision is not None:
            for part in self._joined_parts:
                part.map = _under(part.prefix if len(self._joined_parts) > 1 else None, self.precision.map)

    def _joined(self, parts: list[_Part], base: PrecisionMap) -> PrecisionMap:
        shares = [_renamed(base, lambda name: name if name == LOSS else None)]
        shares += [_prefixed(part.prefix if len(parts) > 1 else None, part.map) for part in parts]
        fields: dict[str, Any] = {
            key: dict(ChainMap(*(getattr(share, key) for share in reversed(shares)))) for key in _BY_NAME
        }
        return dataclasses.replace(base, **fields)


def is_trainable(model: nn.Module) -> bool:
    return any(weight.requires_grad for weight in model.parameters())


def _entries(precision_map: PrecisionMap) -> dict[str, str]:
    return dict.fromkeys(precision_map.rescale, "fp16") | precision_map.modules


def _renamed(precision_map: PrecisionMap, rename: Callable[[str], str | None]) -> PrecisionMap:
    """An entry whose new name is None is left out."""
    fields: dict[str, Any] = {
        key: {new: value for name, value in getattr(precision_map, key).items() if (new := rename(name)) is not None}
        for key in _BY_NAME
    }
    return dataclasses.replace(precision_map, **fields)


def _under(prefix: str | None, precision_map: PrecisionMap) -> PrecisionMap:
    if prefix is None:
        return _renamed(precision_map, lambda name: None if name == LOSS else name)
    return _renamed(precision_map, lambda name: name.partition(".")[2] if name.partition(".")[0] == prefix else None)


def _prefixed(prefix: str | None, precision_map: PrecisionMap) -> PrecisionMap:
    return _renamed(precision_map, lambda name: ".".join(filter(None, (prefix, name))))


def _layout(model: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, weight.shape) for name, weight in model.named_parameters()]
