"""Writes the map for `--save-map`."""

import contextlib
import logging
from pathlib import Path

from fp16doctor.errors import InputError
from fp16doctor.listeners.run.precision import ScriptPrecision
from fp16doctor.records.files import json_text, kept_copy
from fp16doctor.records.map_file import load
from fp16doctor.records.precision_map import PrecisionMap

log = logging.getLogger("fp16doctor")


def save_map(precision: ScriptPrecision, path: Path) -> None:
    """Write the map, and keep what the file holds already: in the new map, or else in a copy. A failure is logged."""
    try:
        now, earlier = precision.map, None
        with contextlib.suppress(InputError):
            earlier = load(path)
        is_alike = earlier is not None and (earlier.mode, earlier.dtype) == (now.mode, now.dtype)
        whole = precision.joined_with(earlier if earlier and is_alike else PrecisionMap(loss=now.loss))
        is_whole = earlier is not None and is_alike and _has_every_entry(whole, earlier)
        if not is_whole and (copy := kept_copy(path, json_text(whole.to_dict()))) is not None:
            log.warning("%s held something that this run's map cannot take in. A copy is in %s.", path, copy)
        whole.save(path)
    except (OSError, InputError) as error:
        log.warning("The map could not be saved, and the run goes on. %s", error)


def _has_every_entry(whole: PrecisionMap, earlier: PrecisionMap) -> bool:
    return earlier.modules.keys() <= whole.modules.keys() and earlier.rescale.keys() <= whole.rescale.keys()
