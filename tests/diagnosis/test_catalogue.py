"""Every rule's two snippets, run as the catalogue says."""

import json
import textwrap
from pathlib import Path

import pytest

from fp16doctor.diagnosis import manual
from fp16doctor.diagnosis.rule_files import built_in_rules
from fp16doctor.records.signals import SIGNALS
from tests.zoo import ROOT

PRELUDE = """\
import torch, fp16doctor
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
layer, other, norm = nn.Linear(32, 32), nn.Linear(32, 32), nn.BatchNorm1d(32)
"""
MODEL_FILE = """\
{setup}
def build_model():
    return nn.ModuleDict(dict(layer=layer, other=other, norm=norm))
def batches():
    while True:
        yield torch.randn(64, 32)
def loss(model, x):
{body}
    return loss
if "optimizer" in globals():
    build_optimizer = lambda model: optimizer
"""
SCRIPT = """\
optimizer = torch.optim.SGD(layer.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu")
{setup}
try:
    for x in torch.randn(40, 64, 32):
        optimizer.zero_grad()
{body}
finally:
    "precision" in globals() and precision.remove()
"""
RULES = {rule.code: rule for rule in built_in_rules()}


def findings(cli, snippet, command):
    lines = snippet.strip().splitlines()
    setup = "\n".join(line for line in lines if line.endswith("# setup"))
    body = "\n".join(line for line in lines if not line.endswith("# setup"))
    name, *options = command.split()
    template, depth = (SCRIPT, 8) if name == "watch" or "--script" in options else (MODEL_FILE, 4)
    Path("snippet.py").write_text(PRELUDE + template.format(setup=setup, body=textwrap.indent(body, " " * depth)))
    if "--map" in options:
        Path("map.json").write_text(options[1])
        options[1] = "map.json"
    result = cli(name, *options, *(["--device", "cpu"] * (name == "scan")), "--json", "report.json", "snippet.py")
    assert result.exit_code in (0, 1), result.output
    return json.loads(Path("report.json").read_text())["findings"]


@pytest.mark.filterwarnings("ignore:.*FP16 will be slower")
@pytest.mark.parametrize("code", [code for code, rule in RULES.items() if rule.example])
def test_the_failing_snippet_gets_the_finding_and_the_corrected_one_is_clean(cli, code):
    example = RULES[code].example
    found = findings(cli, example.failing, example.command)
    assert code in [each["code"] for each in found], found
    assert not any("None" in each["message"] or "{" in each["fix"] for each in found)
    remaining = findings(cli, example.corrected, example.command)
    assert [each for each in remaining if each["code"] == code or each["severity"] != "note"] == []


def test_every_kind_of_signal_has_a_rule():
    assert {condition.signal for rule in RULES.values() for condition in rule.when} == set(SIGNALS)


def test_the_manuals_page_is_current():
    page = (ROOT / "docs" / "rules.md").read_text(encoding="utf-8")
    assert page == manual.markdown(list(RULES.values())), "run: fp16doctor rules --markdown > docs/rules.md"
