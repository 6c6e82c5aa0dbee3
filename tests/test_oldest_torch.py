"""Every command's logic on any supported torch. With no emulation, the CPU's own FP16 kernels stand in for a GPU's."""

import contextlib
import json
from pathlib import Path

import pytest
import torch

import fp16doctor
from fp16doctor.emulation import switch
from fp16doctor.loop.patching import SharedPatch
from tests import zoo

pytestmark = pytest.mark.filterwarnings("ignore:.*FP16 will be slower")
SCRIPT = """
import torch, types
from tests import zoo
model = zoo.loud_net().cuda()
amp = types.SimpleNamespace(scaler=torch.amp.GradScaler("cuda", 64.0), autocast=lambda: torch.autocast("cuda"))
print("last loss", zoo.train(model, amp, torch.optim.Adam(model.parameters()), zoo.data(8))[-1])
"""


@pytest.fixture
def stock_kernels(monkeypatch):
    monkeypatch.setattr(switch, "_kernels", SharedPatch(contextlib.nullcontext))


def test_without_the_means_to_emulate_it_says_so(cli, monkeypatch):
    monkeypatch.delattr(torch.library, "get_kernel", raising=False)
    result = cli("scan", zoo.CASES / "ffn_outlier.py", "--device", "cpu")
    assert (result.exit_code, "needs torch 2.9" in result.stderr) == (2, True)


def test_a_script_is_watched_scanned_tuned_and_run(cli, stock_kernels):
    Path("train.py").write_text(SCRIPT)
    for command in ("watch", "scan"):
        assert "OV005" in cli(command, "--steps", 2, "train.py").stdout
    assert cli("tune").exit_code == 0
    for options in (["--map", "precision_map.json"], ["--catch"]):
        assert float(cli("run", *options, "train.py").stdout.split()[-1]) < 3


@pytest.mark.parametrize("options", [["--rescale"], ["--mode", "master"], ["--mode", "inference"]], ids=str)
def test_each_kind_of_map_is_found_and_passes_a_scan(cli, stock_kernels, options):
    model = zoo.CASES / "ffn_outlier.py"
    assert cli("tune", model, "--steps", 1, *options).exit_code == 0
    assert "layers.4.down" in json.loads(Path("precision_map.json").read_text())["reasons"]
    assert cli("scan", model, "--steps", 1, "--map", "precision_map.json").exit_code == 0


def test_a_transformers_model_with_frozen_fp16_weights_is_scanned_and_generates(stock_kernels):
    model, batches = zoo.loud_llama().half().requires_grad_(False), [torch.arange(8)[None]] * 2
    report = fp16doctor.scan(model, batches, lambda model, x: model(x).logits, steps=1, mode="inference")
    assert (report.findings[0].module, report.generation.tokens) == ("model.layers.1.mlp.down_proj", 12)
    model.model.embed_tokens.float().requires_grad_()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    tuned = fp16doctor.tune(model, batches, lambda model, x: model(x, labels=x, use_cache=False).loss, steps=1)
    assert tuned.map.modules["model.layers.1.mlp.down_proj"] == "fp32"


def test_bench_runs(cli):
    assert cli("bench", zoo.CASES / "silent_norm.py", "--batch-sizes", 4, "--timeout", 10).exit_code == 0
