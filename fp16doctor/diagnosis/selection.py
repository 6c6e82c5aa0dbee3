"""Which rules are loaded, and which of their findings are shown."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp16doctor.diagnosis.rule import Rule
from fp16doctor.diagnosis.rule_files import check_table, load_rules, read_toml
from fp16doctor.errors import InputError, suggestion
from fp16doctor.records.files import StrPath

_MOST_PYPROJECT_BYTES = 2**20
_KEYS = {"rules": list, "select": list, "ignore": list}
_COMMENT = re.compile(r"#\s*fp16doctor\s*:\s*ignore\s*\[([^\]]*)\]", re.IGNORECASE)


@dataclass(frozen=True)
class Selection:
    """Every loaded rule, and the codes whose findings are shown. Hidden ones still count for the verdict."""

    rules: list[Rule]
    shown: frozenset[str]

    def shows(self, rule: Rule, source_line: str) -> bool:
        """Whether the rule is selected, and no `# fp16doctor: ignore[...]` on the line silences it."""
        silenced = _split(_COMMENT.findall(source_line))
        return rule.code in self.shown and not any(_names(label, rule) for label in silenced)


def choose(folders: Sequence[StrPath] = (), select: Sequence[str] = (), ignore: Sequence[str] = ()) -> Selection:
    """Combine the options with the nearest pyproject.toml's `[tool.fp16doctor]`.

    `folders` and `ignore` add to the file's lists. `select` replaces both its `select` and its `ignore`.
    """
    defaults = _project_defaults(Path.cwd())
    rules = load_rules([*defaults.get("rules", ()), *folders])
    selected = codes(rules, select or defaults.get("select") or ["ALL"])
    ignored = codes(rules, ignore) | (set() if select else codes(rules, defaults.get("ignore", ())))
    return Selection(rules, frozenset(selected - ignored))


def codes(rules: list[Rule], wanted: Iterable[str]) -> set[str]:
    """The codes of the rules that `wanted` names, each by a code, a prefix of one, a rule's name, or ALL."""
    found: set[str] = set()
    for asked in _split(wanted):
        named = {rule.code for rule in rules if _names(asked, rule)}
        if not named:
            known = [label for rule in rules for label in (rule.code, rule.name)]
            raise InputError(f"There is no rule {asked!r}.{suggestion(asked, known)} `fp16doctor rules` lists them.")
        found |= named
    return found


def _names(label: str, rule: Rule) -> bool:
    return label.upper() == "ALL" or rule.code.startswith(label.upper()) or label.lower() == rule.name


def _split(labels: Iterable[str]) -> list[str]:
    return [label for text in labels for label in text.replace(",", " ").split()]


def _project_defaults(start: Path) -> dict[str, Any]:
    for folder in (start, *start.parents):
        if (path := folder / "pyproject.toml").is_file():
            table = read_toml(path, _MOST_PYPROJECT_BYTES).get("tool", {}).get("fp16doctor", {})
            check_table(table, _KEYS, (), f"[tool.fp16doctor] of {path}")
            return dict(table) | {"rules": [folder / given for given in table.get("rules", ())]}
    return {}
