"""Renders the rules for `fp16doctor rules`, and as docs/rules.md."""

import textwrap

from fp16doctor.diagnosis.rule import PLACEHOLDER, Rule
from fp16doctor.records.fixing import EDITS
from fp16doctor.records.signals import SIGNALS

_INTRODUCTION = """\
# Rule catalogue

Generated from `rules/` by `fp16doctor rules --markdown`. [Reading a report](reports.md) says how to choose rules and
write your own. Each fix here is for training under autocast. A report fits it to the op and the mode.

In the snippets, `x` is a 64 × 32 FP32 batch, `layer` and `other` are `nn.Linear(32, 32)`, and `norm` is a BatchNorm.
A snippet is the body of `loss`, or of the training loop for a rule of `watch`. Lines marked `# setup` run once.
"""


def flowed(text: str) -> str:
    """The text on one line, with each run of whitespace as one space."""
    return " ".join(text.split())


def advice(rule: Rule) -> str:
    """The rule's fix with no signal to fill it from, so that `{op}` reads `[op]`."""
    return PLACEHOLDER.sub(r"[\1]", flowed(rule.fix))


def edits(rule: Rule) -> str:
    """The source edits that `fix` tries for the rule, as a sentence."""
    return "; ".join(EDITS[name] for name in rule.edits) + "."


def markdown(rules: list[Rule]) -> str:
    """The rule catalogue: an index, a section for each rule, and the table of signals."""
    index = [f"| [{rule.code}](#{rule.code.lower()}) | {rule.severity} | {rule.title} |" for rule in rules]
    signals = [
        f"| `{name}` | {kind.meaning} | {', '.join(f'`{value}`' for value in kind.values)} |"
        for name, kind in SIGNALS.items()
    ]
    parts = [
        _INTRODUCTION,
        "\n".join(["| code | severity | finds |", "|---|---|---|", *index, ""]),
        *map(_section, rules),
    ]
    return "\n".join([*parts, "## Signals\n", "| signal | meaning | values |", "|---|---|---|", *signals, ""])


def _section(rule: Rule) -> str:
    prose = [f"`{rule.name}` ({rule.severity}): {rule.title}.", flowed(rule.explanation), f"**Fix:** {advice(rule)}"]
    prose += [f"**`fp16doctor fix` tries to:** {edits(rule)}"] * bool(rule.edits)
    lines = [f"## {rule.code}", *(textwrap.fill(paragraph, 120, break_on_hyphens=False) for paragraph in prose)]
    if rule.example:
        failing, corrected = rule.example.failing.strip(), rule.example.corrected.strip()
        lines.append(f"```python\n# Found by {rule.example.command}:\n{failing}\n\n# Use instead:\n{corrected}\n```")
    return "\n\n".join(lines) + "\n"
