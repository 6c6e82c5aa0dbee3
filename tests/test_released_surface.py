"""A program written against a release keeps working. `stored/surface-1.json` lists what release 0.1.0 offered."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import typer

import fp16doctor
from fp16doctor.cli import app
from fp16doctor.diagnosis.rule_files import built_in_rules
from fp16doctor.records.signals import SIGNALS
from tests import zoo

RELEASED = json.loads((zoo.ROOT / "tests" / "stored" / "surface-1.json").read_text())


def test_public_names_remain():
    assert [name for name in RELEASED["names"] if not hasattr(fp16doctor, name)] == []


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_arguments_keep_their_place_and_default_and_new_ones_are_optional(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    now = [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]
    released = RELEASED["signatures"][name]
    # An argument that was required may become optional.
    required = {row[0] for row in released if row[2] is None}
    now = [[name, kind, None if name in required else default] for name, kind, default in now]
    positional = [row for row in released if row[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert [row for row in released if row not in now] == []
    assert [row for row in now if row not in released and row[2] is None] == []


def test_results_keep_their_attributes():
    report = fp16doctor.scan(zoo.loud_net(), zoo.data(), zoo.classify, steps=1)
    tuning = fp16doctor.tune(zoo.loud_net(), zoo.data(), zoo.classify, steps=1)
    results = {"report": report, "finding": report.findings[0], "module": report.modules[0]}
    for kind, result in (results | {"tuning": tuning, "map": tuning.map}).items():
        assert set(RELEASED["attributes"][kind]) <= set(dir(result)), kind


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_keep_their_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(RELEASED["flags"][command]) <= {flag for parameter in parameters for flag in parameter.opts}


def field_paths(value, prefix=""):
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in (prefix + key, *field_paths(item, f"{prefix}{key}."))}
    return {path for item in value for path in field_paths(item, prefix)} if isinstance(value, list) else set()


@pytest.mark.parametrize(
    ("command", "cases", "options"),
    [
        ("scan", ["healthy_convnet", "ffn_outlier"], ["--steps", 2]),
        ("tune", ["ffn_outlier"], ["--steps", 2, "--verify", 2]),
        ("bench", ["tiny_gradients"], ["--batch-sizes", 4, "--timeout", 20]),
    ],
)
def test_json_keeps_its_fields(cli, command, cases, options):
    written = set()
    for case in cases:
        cli(command, zoo.CASES / f"{case}.py", *options, "--json", "result.json")
        written |= field_paths(json.loads(Path("result.json").read_text()))
    assert set(RELEASED["json"][command]) - written == set()


def test_rules_keep_their_codes_and_signals_their_values():
    assert RELEASED["rules"].items() <= {rule.code: rule.name for rule in built_in_rules()}.items()
    assert [kind for kind, values in RELEASED["signals"].items() if not set(values) <= set(SIGNALS[kind].values)] == []
