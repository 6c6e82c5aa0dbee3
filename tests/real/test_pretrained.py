"""Pretrained models from the hub."""

import itertools
import json
import math
import re
import runpy
from pathlib import Path

import pytest
import torch

from tests import zoo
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


@pytest.mark.long
def test_flan_t5_under_its_map_follows_fp32_for_fifty_steps(cli):
    cli("tune", REAL / "flan_t5.py", "--verify", 50, "--json", "tune.json")
    curves = read("tune.json")["verify"]
    assert curves["map"]["final_loss"] == pytest.approx(curves["fp32"]["final_loss"], rel=0.02)
    assert curves["map"]["skipped_steps"] <= 1


@pytest.mark.long
def test_flan_t5_base_needs_few_layers_too(cli):
    Path("model.py").write_text((REAL / "flan_t5.py").read_text().replace("flan-t5-small", "flan-t5-base"))
    cli("tune", "--json", "tune.json")
    assert 0 < read("tune.json")["fp32_flop_share"] <= 0.06


@pytest.mark.parametrize(
    "target", [REAL / "resnet50.py", REAL / "wav2vec2.py", "hf:distilbert/distilgpt2"], ids=lambda each: Path(each).stem
)
@pytest.mark.parametrize("steps", [2, pytest.param(8, marks=pytest.mark.long)])
def test_a_healthy_model_gets_no_error_and_a_starting_scale(cli, target, steps):
    assert cli("scan", target, "--steps", steps, "--json", "report.json").exit_code == 0
    assert read("report.json")["loss_scale"]["suggested"] > 1


def test_a_trainer_script_is_scanned_tuned_and_run_unedited(cli):
    script = REAL / "t5_trainer.py"
    assert cli("scan", script, "--steps", 4, "--json", "report.json").exit_code == 1
    assert {finding["module"] for finding in read("report.json")["findings"]} >= {output_layer(6), output_layer(7)}
    assert cli("tune", "--json", "tune.json").exit_code == 0
    assert (read("tune.json")["fp32_flop_share"] <= 0.06, list(Path().rglob("*.safetensors"))) == (True, [])
    shown = python("-m", "fp16doctor", "run", "--map", "precision_map.json", "--catch", script, "--max-steps", 10)
    losses = [float(loss) for loss in re.search(r"^losses (.*)", shown, re.MULTILINE)[1].split()]
    assert 0 < mean(losses[-2:]) < mean(losses[:2])
    assert math.isfinite(float(re.search(r"evaluation.*'eval_loss': ([^,]+)", shown)[1]))


def lora_losses(apply, precision_map=None, **options):
    names = runpy.run_path(str(REAL / "smollm2_lora.py"))
    model = names["build_model"]().train()
    precision = apply(model, precision_map, **options)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    return zoo.train(model, precision, optimizer, itertools.islice(names["batches"](), 10), names["loss"])


@pytest.mark.long
@pytest.mark.parametrize("bits", ["16", "4"])
def test_an_overflow_in_a_frozen_layer_under_lora_is_named_and_cured(cli, apply, monkeypatch, bits):
    monkeypatch.setenv("GAIN", "4")
    monkeypatch.setenv("BITS", bits)
    assert cli("scan", REAL / "smollm2_lora.py", "--steps", 2, "--json", "report.json").exit_code == 1
    report = read("report.json")
    assert (report["verdict"], ".layers.11." in report["findings"][0]["module"]) == ("broken", True)
    assert cli("tune").exit_code == 0
    losses = lora_losses(apply, "precision_map.json")
    assert mean(losses[-2:]) < mean(losses[:2])


@pytest.mark.long
def test_smollm2_as_published_is_at_risk_and_catch_cures_it_past_the_limit(cli, apply, monkeypatch):
    assert cli("scan", REAL / "smollm2_lora.py", "--steps", 2).stdout.startswith("at-risk")
    monkeypatch.setenv("GAIN", "4")
    losses = lora_losses(apply, {"scaler": {"init_scale": 1024}}, catch=True)
    assert math.isnan(losses[0])
    assert mean(losses[-2:]) < mean(losses[2:4])


@pytest.mark.long
def test_flan_t5_halved_throughout_generates_fp32s_text_under_its_map(cli, apply):
    assert cli("tune", REAL / "flan_t5.py", "--mode", "inference", "--steps", 2).exit_code == 0
    names = runpy.run_path(str(REAL / "flan_t5.py"))
    model = names["build_model"]().eval()
    prompts = [
        {key: batch[key] for key in ("input_ids", "attention_mask")}
        for batch in itertools.islice(names["batches"](), 4)
    ]
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    wanted = [model.generate(**prompt, **options) for prompt in prompts]
    apply(model.half(), "precision_map.json")
    for prompt, exact in zip(prompts, wanted, strict=True):
        tokens, logits = model.generate(**prompt, max_new_tokens=12)[:, 1:], torch.stack(exact.logits, 1)
        for row, differs in enumerate(tokens != exact.sequences[:, 1:]):
            # The texts may part only where FP32's best two logits are closer than FP16 can tell apart.
            for step in differs.nonzero()[:1, 0]:
                assert logits[row, step, tokens[row, step]] == pytest.approx(logits[row, step].max(), rel=2**-10)


@pytest.mark.long
def test_flan_t5_follows_fp32_with_factors_and_no_fp32_product(cli):
    cli("tune", REAL / "flan_t5.py", "--rescale", "--verify", 50, "--json", "tune.json")
    tuning = read("tune.json")
    assert (tuning["fp32_flop_share"], tuning["trials"] <= 12) == (0, True)
    assert tuning["verify"]["map"]["final_loss"] == pytest.approx(tuning["verify"]["fp32"]["final_loss"], rel=0.01)
