"""Parses and validates precision maps. People edit them by hand, so each error names its place and its cause."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Any

from fp16doctor.errors import InputError, suggestion
from fp16doctor.formats import power_of_two_below
from fp16doctor.records.files import StrPath, nesting, read_text
from fp16doctor.records.precision_map import MODES, SCHEMA, PrecisionMap, default_loss
from fp16doctor.records.scaling import LARGEST_SCALE, ScalerSettings
from fp16doctor.records.tuning import Tuning

# Room for some 40,000 entries.
MOST_BYTES = 4 * 2**20
MOST_NESTING = 8

_KEYS = ("schema", "$schema", "mode", "dtype", "loss", "modules", "rescale", "scaler", "reasons", "measured")
_PRECISIONS = {"fp32": "fp32", "float32": "fp32", "float": "fp32", "fp16": "fp16", "float16": "fp16", "half": "fp16"}
_DTYPES = {"fp16": "fp16", "float16": "fp16", "half": "fp16", "bf16": "bf16", "bfloat16": "bf16"}
# Scaled values must stay well inside FP32's range.
_LARGEST_FACTOR = 2.0**64

_SCALE: tuple[str, Callable[[float], bool]] = ("between 2^-126 and 2^127", lambda x: 2.0**-126 <= x <= LARGEST_SCALE)
_COUNT: tuple[str, Callable[[float], bool]] = ("a whole number from 1", lambda x: 1 <= x < 2**31 and x == int(x))
_SCALER_KEYS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "init_scale": _SCALE,
    "growth_factor": ("above 1", lambda x: 1 < x <= LARGEST_SCALE),
    "backoff_factor": ("between 0 and 1", lambda x: 0 < x < 1),
    "growth_interval": _COUNT,
    "hysteresis": _COUNT,
    "min_scale": _SCALE,
    "max_scale": _SCALE,
}


def load(path: StrPath) -> PrecisionMap:
    """Read a precision map. Raises InputError, naming the place and the cause, if it is malformed."""
    text = read_text(path, MOST_BYTES)
    try:
        return parse(json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}:{error.colno}: not valid JSON: {error.msg}.{_hint(error)}") from None
    except RecursionError:
        raise InputError(f"{path}: nested deeper than the limit of {MOST_NESTING} levels.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def as_map(source: PrecisionMap | Tuning | dict[str, Any] | StrPath) -> PrecisionMap:
    """A checked map from any form in which users give one: an object, a result of `tune`, a dict or a path."""
    if isinstance(source, Tuning):
        if source.map is None:
            raise InputError(f"tune found no map. {source.failure}")
        return source.map
    if isinstance(source, PrecisionMap):
        return parse(source.to_dict())
    return parse(source) if isinstance(source, dict) else load(source)


def parse(data: Any) -> PrecisionMap:
    """A map from its decoded JSON. Raises InputError, naming the key, if it is malformed."""
    if nesting(data) > MOST_NESTING:
        raise InputError(f"nested deeper than the limit of {MOST_NESTING} levels.")
    _check_schema(_object(data, "a precision map"))
    _check_keys(data, _KEYS, "the map")
    mode = parse_mode(data.get("mode", "autocast"))
    entries = _object(data.get("modules", {}), '"modules"')
    reasons = _object(data.get("reasons", {}), '"reasons"')
    if not all(isinstance(reason, str) for reason in reasons.values()):
        raise InputError('each of "reasons" must be text.')
    dtype = parse_dtype(data.get("dtype", "fp16"))
    return PrecisionMap(
        mode=mode,
        dtype=dtype,
        rescale={name: _factors(name, value) for name, value in _object(data.get("rescale", {}), '"rescale"').items()},
        loss=_precision(data.get("loss", default_loss(mode)), '"loss"', dtype),
        modules={name: _precision(value, f"module {name!r}", dtype) for name, value in entries.items()},
        scaler=parse_scaler(data.get("scaler", {})),
        reasons=dict(reasons),
        measured=dict(_object(data.get("measured", {}), '"measured"')),
    )


def parse_mode(value: Any) -> str:
    """Normalise a mode's spelling to one of MODES, or raise InputError."""
    mode = str(value).strip().lower().replace("_", "-")
    if mode not in MODES:
        raise InputError(f"the mode is {value!r}, but must be one of {', '.join(MODES)}.{suggestion(mode, MODES)}")
    return mode


def mode_for(given: PrecisionMap | None, asked: str | None) -> str:
    """The mode to run in: `asked`, else the map's, else autocast. Raises InputError if `asked` and the map differ."""
    mode = parse_mode(asked) if asked is not None else given.mode if given else "autocast"
    if given is not None and given.mode != mode:
        raise InputError(
            f'The map is for mode {given.mode!r}, not {mode!r}. Tune again in that mode, or edit its "mode".'
        )
    return mode


def parse_dtype(value: Any) -> str:
    """Normalise a dtype's spelling to "fp16" or "bf16", or raise InputError."""
    if _spelt(value) not in _DTYPES:
        raise InputError(f'the dtype is {value!r}, but must be "fp16" or "bf16".')
    return _DTYPES[_spelt(value)]


def dtype_for(given: PrecisionMap | None, asked: str | None) -> str:
    """The 16-bit format to run in: `asked`, else the map's, else FP16. Raises InputError if the first two differ."""
    dtype = parse_dtype(asked) if asked is not None else given.dtype if given else "fp16"
    if given is not None and given.dtype != dtype:
        raise InputError(
            f'The map is for {given.dtype}, not {dtype}. Tune again with that --dtype, or edit its "dtype".'
        )
    return dtype


def parse_scaler(data: Any) -> ScalerSettings:
    """The scaler's settings from a map's "scaler" object, with defaults for those left out."""
    _check_keys(_object(data, '"scaler"'), _SCALER_KEYS, '"scaler"')
    given: dict[str, Any] = {}
    for key, value in data.items():
        wanted, allows = _SCALER_KEYS[key]
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            raise InputError(f"scaler.{key} is {value!r}, but must be a number, without quotes.")
        if not allows(value):
            raise InputError(f"scaler.{key} is {value!r}, but must be {wanted}.")
        given[key] = int(value) if _SCALER_KEYS[key] is _COUNT else float(value)
    settings = ScalerSettings(**given)
    if "init_scale" not in given:
        settings = dataclasses.replace(settings, init_scale=settings.clamp(settings.init_scale))
    if not settings.min_scale <= settings.init_scale <= (settings.max_scale or LARGEST_SCALE):
        raise InputError("the scaler needs min_scale <= init_scale <= max_scale.")
    return settings


def _check_schema(data: dict[str, Any]) -> None:
    version = data.get("schema")
    if version is None:
        _check_keys(data, _KEYS, "the map")
        raise InputError('"schema" is missing. Add "schema": 1.')
    if type(version) not in (int, float) or not version >= 1 or (version < SCHEMA and version != 1):
        raise InputError(f'"schema" is {version!r}, but must be the number 1 or {SCHEMA}.')
    if version > SCHEMA:
        raise InputError(f"this map has schema {version}, and this release reads up to {SCHEMA}. Upgrade fp16doctor.")


def _check_keys(data: dict[str, Any], known: Iterable[str], where: str) -> None:
    for key in data:
        if key not in known:
            raise InputError(f"unknown key {key!r} in {where}.{suggestion(str(key).lower(), known)}")


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a JSON object, in braces.")
    return value


def _factors(name: str, value: Any) -> dict[str, float]:
    where = f"the rescale entry {name!r}"
    _check_keys(_object(value, where), ("output", "gradient"), where)
    for kind, factor in value.items():
        if isinstance(factor, bool) or not isinstance(factor, (int, float)):
            raise InputError(f"{kind} in {where} is {factor!r}, but must be a number, without quotes.")
        if not 1 / _LARGEST_FACTOR <= factor <= _LARGEST_FACTOR or power_of_two_below(factor) != factor:
            raise InputError(f"{kind} in {where} is {factor!r}, but must be a power of two from 2^-64 to 2^64.")
    if not value:
        raise InputError(f'{where} needs "output" or "gradient".')
    return {kind: float(factor) for kind, factor in value.items()}


def _spelt(value: Any) -> str:
    return str(value).strip().lower().removeprefix("torch.")


def _precision(value: Any, what: str, dtype: str) -> str:
    """Normalise an entry to "fp16" or "fp32". The map's own 16-bit `dtype` counts as "fp16"."""
    spelt = "fp16" if _DTYPES.get(_spelt(value)) == dtype else _spelt(value)
    if spelt not in _PRECISIONS:
        raise InputError(f'{what} is {value!r}, but must be "fp16" or "fp32".')
    return _PRECISIONS[spelt]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise InputError(f"the key {key!r} is given twice.")
        result[key] = value
    return result


def _refuse_constant(name: str) -> None:
    raise InputError(f"{name} is not a JSON number.")


def _hint(error: json.JSONDecodeError) -> str:
    """A sentence of advice for a common JSON mistake, or ""."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return " The file is empty."
    if before.endswith(",") and after.startswith(("}", "]")):
        return " Remove the trailing comma."
    if after.startswith(("/", "#")):
        return " JSON has no comments."
    if after.startswith(("'", "“", "”")):
        return " Use straight double quotes."
    if after.startswith("```"):
        return " Remove the code fence."
    if after.startswith("<<<<<<<"):
        return " It holds an unresolved merge conflict."
    return ""
