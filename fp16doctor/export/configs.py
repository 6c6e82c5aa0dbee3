"""The eps of a model's norms, where its config holds that, and so can shrink it with the values that it guards."""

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
    """Of these networks, by their subfolders. Empty unless each has a config, since they may share a value."""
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
