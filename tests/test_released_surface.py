"""A program written against a release keeps working. `stored/surface-1.json` lists what release 0.1.0 offered."""

import inspect
import json
import pkgutil
import tomllib
from pathlib import Path

import pytest
import torch
import typer

import fp16doctor
from fp16doctor.cli import app
from fp16doctor.diagnosis.rule_files import built_in_rules
from fp16doctor.integrations.lightning import PrecisionPlugin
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


def test_results_keep_their_attributes(apply):
    report = fp16doctor.scan(zoo.loud_net(), zoo.data(), zoo.classify, steps=1)
    tuning = fp16doctor.tune(zoo.loud_net(), zoo.data(), zoo.classify, steps=1)
    model, promotions = zoo.loud_net(), []
    precision = apply(model, catch=True, on_promote=promotions.append)
    zoo.train(model, precision, torch.optim.SGD(model.parameters()), zoo.data(1))
    results = {
        "report": report,
        "finding": report.findings[0],
        "module": report.modules[0],
        "tuning": tuning,
        "map": tuning.map,
        "loss_scale": tuning.loss_scale,
        "precision": precision,
        "promotion": promotions[0],
        "capture": fp16doctor.capture(),
        "plugin": PrecisionPlugin(),
    }
    for kind, names in RELEASED["attributes"].items():
        assert set(names) <= set(dir(results[kind])), kind
    assert set(RELEASED["stats"]) <= set(precision.stats())


def test_the_extras_remain():
    project = tomllib.loads((zoo.ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert set(RELEASED["extras"]) <= set(project["optional-dependencies"])


def flag_defaults(command):
    """The default of each flag, as text. The command "" is the program itself."""
    program = typer.main.get_command(app)
    parameters = (program.commands[command] if command else program).params
    return {flag: str(each.default) for each in parameters for flag in each.opts if flag.startswith("-")}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_keep_their_flags_and_defaults(command):
    now = flag_defaults(command)
    assert set(RELEASED["flags"][command]) - set(now) == set()
    assert RELEASED["defaults"].get(command, {}).items() <= now.items()


def field_paths(value, prefix=""):
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in (prefix + key, *field_paths(item, f"{prefix}{key}."))}
    return {path for item in value for path in field_paths(item, prefix)} if isinstance(value, list) else set()


# Between them, a command's runs fill every part of its JSON that may be null.
RUNS = {
    "scan": [
        [zoo.CASES / "healthy_promoted.py", "--steps", 1],
        [zoo.CASES / "silent_norm.py", "--steps", 1],
        [zoo.ROOT / "tests/real/tiny_gemma.py", "--steps", 1, "--mode", "inference"],
    ],
    "watch": [["--steps", 2, zoo.ROOT / "examples/clips_too_early.py"]],
    "tune": [
        [zoo.CASES / "ffn_outlier.py", "--steps", 1, "--verify", 2, "--rescale"],
        [zoo.CASES / "rotary_positions.py", "--steps", 1, "--dtype", "bf16"],
    ],
    "bench": [[zoo.CASES / "tiny_gradients.py", "--batch-sizes", 4, "--timeout", 20]],
}


def written_fields(cli, command):
    fields = set()
    for index, arguments in enumerate(RUNS[command]):
        result = cli(command, "--json", f"{command}-{index}.json", *arguments)
        assert result.exit_code in (0, 1), result.output
        fields |= field_paths(json.loads(Path(f"{command}-{index}.json").read_text()))
    return fields


@pytest.mark.parametrize("command", RELEASED["json"])
def test_json_keeps_its_fields(cli, command):
    assert set(RELEASED["json"][command]) - written_fields(cli, command) == set()


def test_rules_keep_their_codes_and_signals_their_values():
    assert RELEASED["rules"].items() <= {rule.code: rule.name for rule in built_in_rules()}.items()
    assert [kind for kind, values in RELEASED["signals"].items() if not set(values) <= set(SIGNALS[kind].values)] == []
