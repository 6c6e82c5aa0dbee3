import json
from pathlib import Path

import pytest
import torch

from tests import zoo


def scanned(cli, name, *options):
    cli("scan", zoo.CASES / f"{name}.py", "--steps", 4, "--json", "report.json", *options)
    return json.loads(Path("report.json").read_text())


@pytest.mark.parametrize("name", ["ffn_outlier", "tiny_gradients", "no_scale_fits"])
def test_faults_of_range_are_no_faults_in_bfloat16(cli, name):
    report = scanned(cli, name, "--dtype", "bf16")
    assert (report["verdict"], report["loss_scale"], report["run"]["dtype"]) == ("safe", None, "bf16")
    assert "bfloat16" in report["headline"]


@pytest.mark.parametrize("name", zoo.HEALTHY)
def test_no_healthy_case_is_broken(cli, name):
    assert scanned(cli, name, "--dtype", "bf16")["verdict"] in ("safe", "at-risk")


def test_rounded_positions_are_a_fault_in_both_formats_and_a_map_cures_them(cli, apply):
    assert [scanned(cli, name)["bfloat16"] for name in ("ffn_outlier", "rotary_positions")] == ["safe", "broken"]
    first = scanned(cli, "rotary_positions", "--dtype", "bf16")["findings"][0]
    assert first["source"].endswith("# <- fault")
    assert ("bfloat16's steps" in first["message"], "FP16" in first["message"] + first["title"]) == (True, False)
    assert cli("tune").exit_code == 0
    assert scanned(cli, "rotary_positions", "--map", "precision_map.json")["verdict"] == "safe"


def test_apply_uses_bfloat16_autocast_and_no_scaler(apply):
    model, x = zoo.mlp(), next(zoo.data())[0]
    precision = apply(model, {"schema": 2, "dtype": "bf16", "modules": {"0": "fp32"}})
    with precision.autocast():
        assert (model[0](x).dtype, model(x).dtype) == (torch.float32, torch.bfloat16)
    assert (precision.scaler.is_enabled(), precision.map.to_dict()["dtype"]) == (False, "bf16")
