"""A rule: a condition on signals, and what to say when it holds."""

import re
from dataclasses import dataclass, field
from typing import Any

from fp16doctor.formats import HALF
from fp16doctor.records.profile import Signal
from fp16doctor.records.quantities import number, percent, scale
from fp16doctor.records.resolution import matches

# Not str.format, which would let a rule reach into attributes.
PLACEHOLDER = re.compile(r"\{(\w+)(?::(percent|scale))?\}")
_OP_WORDS = {None: "op", "_to_copy": "cast"}
SITE_VALUES = ("op", "module", "step")


def format_values() -> dict[str, float]:
    """The limits of the format being judged, for the placeholders `{largest}` and `{smallest}`."""
    return {"largest": HALF.largest, "smallest": float(f"{HALF.smallest_subnormal:.0e}")}


@dataclass(frozen=True)
class Condition:
    """A rule file's `[when]` table. Every test that it gives must hold."""

    signal: str
    phase: str | None = None
    ops: tuple[str, ...] = ()
    module: str | None = None
    in_loss: bool | None = None
    above: dict[str, float] = field(default_factory=dict)
    below: dict[str, float] = field(default_factory=dict)
    equals: dict[str, Any] = field(default_factory=dict)

    def holds(self, signal: Signal) -> bool:
        site, values = signal.site, signal.values
        numbers = {key: value for key, value in values.items() if isinstance(value, (int, float))}
        return (
            signal.kind == self.signal
            and self.phase in (None, signal.phase)
            and (not self.ops or site.op in self.ops)
            and (self.module is None or (site.module is not None and matches(self.module, site.module)))
            and self.in_loss in (None, site.module is None)
            and all(key in numbers and numbers[key] > bound for key, bound in self.above.items())
            and all(key in numbers and numbers[key] < bound for key, bound in self.below.items())
            and all(values.get(key) == wanted for key, wanted in self.equals.items())
        )


@dataclass(frozen=True)
class Example:
    """A snippet that gets the rule's finding, and one that does not. The tests run both."""

    failing: str
    corrected: str
    # The command line that shows the finding.
    command: str = "scan"


@dataclass(frozen=True)
class Rule:
    """One rule file. It holds for a signal if any of its conditions does."""

    code: str
    name: str
    title: str
    severity: str
    when: tuple[Condition, ...]
    message: str
    fix: str
    explanation: str = ""
    example: Example | None = None
    # What an error from this rule makes the verdict.
    verdict: str = "broken"
    # Whether the rule applies only to signals that no other built-in rule holds for.
    fallback: bool = False
    # The names of the source edits that `fix` tries, in this order.
    edits: tuple[str, ...] = ()
    built_in: bool = False

    def holds(self, signal: Signal) -> bool:
        return any(condition.holds(signal) for condition in self.when)


Match = tuple[Rule, Signal]


def fill(template: str, signal: Signal) -> str:
    """Replace a template's placeholders with the signal's values, formatted for reading. A missing value gives ""."""
    place = {
        "op": _OP_WORDS.get(signal.site.op, signal.site.op),
        "module": signal.site.module or "",
        "step": signal.step,
    }
    values = format_values() | signal.values | place

    def show(found: re.Match[str]) -> str:
        value = values.get(found[1], "")
        if not isinstance(value, (int, float)):
            return str(value)
        return {"percent": percent, "scale": scale}.get(found[2], number)(value)

    return PLACEHOLDER.sub(show, " ".join(template.split()))
