"""Finds the norms' eps in a Transformers or diffusers config, so that a fold can scale it with the norms' inputs."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fp16doctor.export.folder import library_of


class Setting(NamedTuple):
    """An eps in a config. `owner` is a Transformers config, or a diffusers model."""

    name: str
    value: float
    owner: Any
    # The modules that take this eps from the config, each with the name of its attribute.
    holders: list[tuple[nn.Module, str]]

    @property
    def mark(self) -> float:
        """The next float after the value. It computes the same, and tells this eps from an equal one in the code."""
        return math.nextafter(self.value, math.inf)

    def under(self, epsilons: Mapping[float, float]) -> float:
        """The value under a fold, whose `epsilons` give what each mark becomes."""
        return self.value * (epsilons.get(self.mark, self.mark) / self.mark)

    def change(self, value: float) -> None:
        """Set the eps in the config, and in the modules that were built from it."""
        key = self.name.rpartition(".")[2]
        if isinstance(self.owner, nn.Module):
            self.owner.register_to_config(**{key: value})  # type: ignore[operator]
        else:
            setattr(self.owner, key, value)
        for module, attribute in self.holders:
            setattr(module, attribute, value)


def marked_settings(parts: Mapping[str, Any]) -> list[Setting]:
    """Every eps in the configs of these networks, which are keyed by subfolder. Each is changed to its mark.

    Which modules follow a config is seen by building its network again, with no weights. Many have some norms that do
    not, as Swin and DeepSeek do.
    """
    # All are read before any is changed, since two networks may share a config.
    found = {
        name: list(_settings_in(part, f"{name}." * bool(name))) for name, part in parts.items() if library_of(part)
    }
    for name, settings in found.items():
        for setting in settings:
            setting.change(setting.mark)
        rebuilt = _rebuilt(parts[name]) if settings else {}
        for setting in settings:
            setting.holders.extend(
                (module, key)
                for path, module in parts[name].named_modules()
                for key, value in (vars(rebuilt[path]) if path in rebuilt else {}).items()
                if isinstance(value, float) and value == setting.mark and vars(module).get(key) == setting.value
            )
            setting.change(setting.mark)
    return [setting for settings in found.values() for setting in settings]


def _rebuilt(part: Any) -> dict[str, nn.Module]:
    """The modules of a network that is built from the config of `part`. Empty if its class needs more than that."""
    with contextlib.suppress(Exception), torch.device("meta"):
        if library_of(part) == "transformers":
            return dict(type(part)(copy.deepcopy(part.config)).named_modules())
        # A private key lists the settings that were left at their defaults, which `from_config` would then ignore.
        public = {key: value for key, value in part.config.items() if not key.startswith("_")}
        return dict(type(part).from_config(public).named_modules())
    return {}


def _settings_in(holder: Any, prefix: str) -> Iterator[Setting]:
    config = holder.config if isinstance(holder, nn.Module) else holder
    owner, items = (holder, config) if isinstance(config, Mapping) else (config, vars(config))
    for key, value in items.items():
        if isinstance(value, float) and value > 0 and {"eps", "epsilon"} & set(key.split("_")):
            yield Setting(prefix + key, value, owner, [])
        elif key in getattr(config, "sub_configs", ()) and value is not None:
            yield from _settings_in(value, f"{prefix}{key}.")
