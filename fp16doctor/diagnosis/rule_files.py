"""Reads rules from TOML files. A rule is data: loading one runs no code."""

import functools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fp16doctor.analysis import thresholds
from fp16doctor.diagnosis.rule import PLACEHOLDER, SITE_VALUES, Condition, Example, Rule, format_values
from fp16doctor.errors import InputError, suggestion
from fp16doctor.records.files import StrPath, nesting, read_text
from fp16doctor.records.fixing import EDITS
from fp16doctor.records.report import SEVERITIES
from fp16doctor.records.signals import SIGNALS

MOST_BYTES = 64 * 2**10
MOST_NESTING = 8

_RULE = {"code": str, "name": str, "title": str, "severity": str, "message": str, "fix": str, "explanation": str}
_RULE_KEYS: dict[str, Any] = _RULE | {"when": (dict, list), "example": dict, "verdict": str, "fallback": bool}
_CONDITION_KEYS = {"signal": str, "phase": str, "ops": list, "module": str, "in_loss": bool}
_CONDITION_KEYS |= {"above": dict, "below": dict, "equals": dict}
_EXAMPLE_KEYS = {"failing": str, "corrected": str, "command": str}
_TYPE_NAMES = {str: "text", bool: "true or false", list: "a list", dict: "a table", (dict, list): "a table"}


@functools.cache
def built_in_rules() -> tuple[Rule, ...]:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "rules" if (package / "rules").is_dir() else package.parent / "rules"
    return tuple(read_rule(path, built_in=True) for path in sorted(folder.glob("*.toml")))


def load_rules(folders: Iterable[StrPath] = ()) -> list[Rule]:
    """The built-in rules, and then those in `folders`. Raises InputError for a bad rule or a repeated code."""
    rules = {rule.code: rule for rule in built_in_rules()}
    for folder in dict.fromkeys(Path(given).resolve() for given in folders):
        paths = [path for path in sorted(folder.glob("*.[tT][oO][mM][lL]")) if not path.name.startswith(".")]
        if not paths:
            raise InputError(f"{folder} is not a folder with .toml rules in it.")
        for path in paths:
            rule = read_rule(path)
            if rules.setdefault(rule.code, rule) is not rule:
                raise InputError(f"{path}: the code {rule.code} is taken by the rule {rules[rule.code].name}.")
    return list(rules.values())


def read_toml(path: Path, most_bytes: int) -> dict[str, Any]:
    try:
        data = tomllib.loads(read_text(path, most_bytes))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path}: nested deeper than the limit of {MOST_NESTING} levels.") from None
    return data


def read_rule(path: Path, built_in: bool = False) -> Rule:
    data = read_toml(path, MOST_BYTES)
    try:
        if nesting(data) > MOST_NESTING:
            raise InputError(f"nested deeper than the limit of {MOST_NESTING} levels.")
        return _parse(data, built_in)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def check_table(table: Any, keys: dict[str, Any], required: Iterable[str], where: str) -> None:
    """Raise InputError unless `table` has only these keys, with these types, and all the `required` ones."""
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table.")
    for key, value in table.items():
        if key not in keys:
            raise InputError(f"unknown key {key!r} in {where}.{suggestion(key, keys)}")
        if not isinstance(value, keys[key]):
            raise InputError(f"{key!r} in {where} must be {_TYPE_NAMES[keys[key]]}.")
        if keys[key] is list and not all(isinstance(item, str) for item in value):
            raise InputError(f"{key!r} in {where} must be a list of text.")
    for key in required:
        if table.get(key) in (None, "", [], {}):
            raise InputError(f"{where} needs {key!r}.")


def _parse(data: dict[str, Any], built_in: bool) -> Rule:
    check_table(
        data,
        _RULE_KEYS | ({"edits": list} if built_in else {}),
        ("code", "name", "severity", "when", "message", "fix"),
        "the rule",
    )
    code = data["code"].strip().upper()
    if not re.fullmatch(r"[A-Z]+[0-9]+", code):
        raise InputError(f"the code {data['code']!r} must be letters and then digits, such as MY001.")
    tables = data["when"] if isinstance(data["when"], list) else [data["when"]]
    when = tuple(_condition(_with_thresholds(table) if built_in else table) for table in tables)
    for condition in when:
        known = (*SIGNALS[condition.signal].values, *SITE_VALUES, *format_values())
        for name, _ in PLACEHOLDER.findall(data["message"] + data["fix"]):
            _one_of(name, known, f"the placeholder for a {condition.signal!r} signal")
    if "example" in data:
        check_table(data["example"], _EXAMPLE_KEYS, ("failing", "corrected"), "[example]")
    checked = {
        "code": code,
        "title": data.get("title", data["name"].replace("-", " ")),
        "severity": _one_of(data["severity"].lower(), SEVERITIES, "the severity"),
        "verdict": _one_of(data.get("verdict", "broken"), ("broken", "needs-scale", "broken-in-fp32"), "the verdict"),
        "when": when,
        "edits": tuple(_one_of(edit, tuple(EDITS), "the edit") for edit in data.get("edits", ())),
        "example": Example(**data["example"]) if "example" in data else None,
    }
    return Rule(**(data | checked), built_in=built_in)


def _with_thresholds(table: dict[str, Any]) -> dict[str, Any]:
    """Replace each bound that is given as a name with that constant of `analysis.thresholds`."""

    def resolved(bounds: dict[str, Any]) -> dict[str, Any]:
        return {key: getattr(thresholds, bound) if isinstance(bound, str) else bound for key, bound in bounds.items()}

    return table | {test: resolved(table[test]) for test in ("above", "below") if test in table}


def _condition(table: Any) -> Condition:
    check_table(table, _CONDITION_KEYS, ("signal",), "[when]")
    values = SIGNALS[_one_of(table["signal"], tuple(SIGNALS), "the signal")].values
    _one_of(table.get("phase", "forward"), ("forward", "backward", "optimizer"), "the phase")
    for test in ("above", "below", "equals"):
        for name, bound in table.get(test, {}).items():
            _one_of(name, values, f"the value that `{test}` tests")
            if test != "equals" and type(bound) not in (int, float):
                raise InputError(f"{test}.{name} must be a number, without quotes.")
    return Condition(**(table | {"ops": tuple(table.get("ops", ()))}))


def _one_of(value: str, allowed: tuple[str, ...], what: str) -> str:
    if value not in allowed:
        raise InputError(
            f"{what} is {value!r}.{suggestion(value, allowed) or ' It may be: ' + ', '.join(allowed) + '.'}"
        )
    return value
