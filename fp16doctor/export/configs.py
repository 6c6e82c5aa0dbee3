"""Finds the norms' eps in a Transformers or diffusers config, so that a fold can scale it with the norms' inputs."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from fp16doctor.export.folder import library_of


class Setting(NamedTuple):
    """An eps in a config. `owner` is a Transformers config, or a diffusers model."""

    name: str
    value: float
    owner: Any

    def change(self, value: float) -> None:
        key = self.name.rpartition(".")[2]
        if isinstance(self.owner, nn.Module):
            self.owner.register_to_config(**{key: value})  # type: ignore[operator]
        else:
            setattr(self.owner, key, value)


def eps_settings(parts: Mapping[str, Any]) -> list[Setting]:
    """Every eps in the configs of these networks, which are keyed by subfolder.

    Empty unless all have a config. An eps is recognised by its value, so a network with no config could share one that
    cannot be changed there.
    """
    if not all(map(library_of, parts.values())):
        return []
    return [setting for name, part in parts.items() for setting in _settings_in(part, f"{name}." * bool(name))]


def _settings_in(holder: Any, prefix: str) -> Iterator[Setting]:
    config = holder.config if isinstance(holder, nn.Module) else holder
    owner, items = (holder, config) if isinstance(config, Mapping) else (config, vars(config))
    for key, value in items.items():
        if isinstance(value, float) and value > 0 and {"eps", "epsilon"} & set(key.split("_")):
            yield Setting(prefix + key, value, owner)
        elif key in getattr(config, "sub_configs", ()) and value is not None:
            yield from _settings_in(value, f"{prefix}{key}.")
