"""Pretrained models from the hub."""

import json
import math
import re
from pathlib import Path

import pytest

from tests.test_examples import EXAMPLES, python
from tests.zoo import ROOT, mean

pytestmark = pytest.mark.hub
REAL = ROOT / "tests" / "real"


def output_layer(block):
    return f"encoder.block.{block}.layer.1.DenseReluDense.wo"


def read(path):
    return json.loads(Path(path).read_text())


def finetune(*options):
    shown = python(EXAMPLES / "finetune_t5.py", *options)
    return [float(loss) for loss in re.findall(r"loss (\S+)", shown)], int(shown.split()[-1])


def test_flan_t5_is_scanned_tuned_and_trained(cli):
    assert cli("scan", REAL / "flan_t5.py", "--json", "report.json").exit_code == 1
    report = read("report.json")
    findings = {finding["module"]: finding for finding in report["findings"]}
    assert (report["verdict"], set(findings)) == ("broken", {output_layer(block) for block in (1, 2, 6, 7)})
    assert all("self.wo(" in finding["source"] for finding in findings.values())
    assert all(150_000 < findings[output_layer(block)]["values"]["peak"] < 250_000 for block in (6, 7))

    assert cli("tune", "--json", "tune.json").exit_code == 0
    assert read("tune.json")["fp32_flop_share"] <= 0.06
    assert read("tune.json")["trials"] <= 8
    losses, skipped = finetune()
    assert mean(losses[-4:]) < mean(losses[:4]) / 2
    assert skipped <= 1
    assert all(map(math.isnan, finetune("--plain", "--steps", 2)[0]))


def test_flan_t5_starts_learning_under_catch_with_no_map():
    _, skipped = finetune("--catch", "--steps", 5)
    assert skipped < 5


@pytest.mark.slow
def test_flan_t5_under_its_map_follows_fp32_for_fifty_steps(cli):
    cli("tune", REAL / "flan_t5.py", "--verify", 50, "--json", "tune.json")
    curves = read("tune.json")["verify"]
    assert curves["map"]["final_loss"] == pytest.approx(curves["fp32"]["final_loss"], rel=0.02)
    assert curves["map"]["skipped_steps"] <= 1


@pytest.mark.slow
def test_flan_t5_base_needs_few_layers_too(cli):
    Path("model.py").write_text((REAL / "flan_t5.py").read_text().replace("flan-t5-small", "flan-t5-base"))
    cli("tune", "--json", "tune.json")
    assert 0 < read("tune.json")["fp32_flop_share"] <= 0.06


@pytest.mark.parametrize(
    "target", [REAL / "resnet50.py", REAL / "wav2vec2.py", "hf:distilbert/distilgpt2"], ids=lambda each: Path(each).stem
)
def test_a_healthy_model_gets_no_error_and_a_starting_scale(cli, target):
    assert cli("scan", target, "--json", "report.json").exit_code == 0
    assert read("report.json")["loss_scale"]["suggested"] > 1
