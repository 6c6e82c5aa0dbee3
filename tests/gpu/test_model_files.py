"""`scan`, `tune`, `bench` and `check-gpu` on CUDA devices."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import fp16doctor
from fp16doctor.bench import device
from fp16doctor.emulation import probes
from fp16doctor.torch_support import private
from tests import zoo
from tests.gpu import models
from tests.gpu.models import Split, classify

pytestmark = pytest.mark.gpu


def first_error(report):
    return report.verdict, report.findings[0].code, report.findings[0].module


@pytest.mark.parametrize("mode", ["autocast", "master", "inference"])
def test_a_split_model_is_scanned_and_cured_where_it_is(mode):
    assert fp16doctor.scan(Split(), zoo.data(), classify, steps=2, mode=mode).verdict == "safe"
    model = Split(gain=600)
    report = fp16doctor.scan(model, zoo.data(), classify, steps=2, mode=mode)
    assert (report.verdict, report.findings[0].module) == ("broken", "back.0")
    assert report.run.numerics.startswith("native on")
    assert fp16doctor.tune(model, zoo.data(), classify, steps=2, mode=mode).map.modules["back.0"] == "fp32"
    assert models.devices_of(model) == models.devices_of(Split())


def test_tune_verifies_a_split_model_by_training_it():
    tuned = fp16doctor.tune(Split(gain=600), zoo.data(), classify, steps=2, verify=4)
    assert tuned.curves[2].final_loss == pytest.approx(tuned.curves[0].final_loss, rel=0.02)


def test_a_model_with_its_first_layers_on_the_cpu_is_scanned_where_it_is():
    model = Split(gain=600, first="cpu")
    report = fp16doctor.scan(model, zoo.data(), classify, steps=2)
    assert (report.verdict, report.findings[0].module) == ("broken", "back.0")
    assert model.front[0].weight.device.type == "cpu"


@pytest.mark.parametrize(
    ("mode", "first"),
    [("autocast", 0), *(pytest.param("inference", first, marks=pytest.mark.long) for first in (0, "cpu"))],
)
def test_a_model_under_a_device_map_is_scanned_and_cured(mode, first):
    model, data = models.dispatched(models.llama(gain=1000), first), models.sentences(4)
    report = fp16doctor.scan(model, data, models.next_token_loss, steps=1, mode=mode)
    assert first_error(report) == ("broken", "OV002", "model.layers.1.mlp.down_proj")
    tuned = fp16doctor.tune(model, data, models.next_token_loss, steps=1, mode=mode, rescale=True)
    assert "model.layers.1.mlp.down_proj" in tuned.map.rescale | tuned.map.modules


def test_dropout_falls_alike_in_both_precisions_on_every_card():
    model = Split()
    model.front.append(nn.Dropout(0.5))
    model.back.insert(2, nn.Dropout(0.5))
    assert fp16doctor.scan(model, zoo.data(), classify, steps=2).gradient_error < 0.01


@pytest.mark.parametrize("name", ["silent_norm", "tiny_gradients", "tied_matching"])
def test_the_card_may_be_the_default_device(name):
    with torch.device(models.last_card()):
        assert zoo.scan_case(name, device="cuda").verdict == zoo.EXPECTED[name]["verdict"]


def test_tune_works_with_the_card_as_the_default_device():
    batches = list(zoo.data(6))
    with torch.device(models.last_card()):
        tuned = fp16doctor.tune(zoo.loud_net(), batches, zoo.classify, steps=2, verify=2, rescale=True)
    assert tuned.map.modules["0"] == "fp32"


def test_the_lengths_of_packed_sequences_stay_on_the_cpu():
    def loss(model, batch):
        assert (batch["x"].is_cuda, batch["lengths"].is_cuda) == (True, False)
        return model(nn.utils.rnn.pack_padded_sequence(batch["x"], batch["lengths"]).data).square().mean()

    batches = [{"x": torch.randn(6, 3, 32), "lengths": torch.tensor([6, 4, 2])}]
    assert fp16doctor.scan(zoo.mlp(), batches, loss, steps=1).verdict == "safe"


def test_a_model_that_switches_tf32_on_does_not_reach_the_fp32_reference():
    class Convolutions(private.TorchDispatchMode):
        """Lies beneath the scan's own modes, so it sees the flags that the kernel would."""

        allowed_tf32 = frozenset()

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.convolution.default and args[0].dtype == torch.float32:
                self.allowed_tf32 |= {torch.backends.cudnn.allow_tf32}
            return op(*args, **(kwargs or {}))

    def loss(model, batch):
        with torch.backends.cudnn.flags(enabled=True):
            return model(batch[0][:, None]).square().mean()

    with Convolutions() as seen:
        assert fp16doctor.scan(nn.Conv1d(1, 8, 3), zoo.data(), loss, steps=1).verdict == "safe"
    assert seen.allowed_tf32 == {False}


def test_trainable_bfloat16_weights_are_refused_by_the_stock_scaler():
    (model := Split()).front[0].bfloat16()
    report = fp16doctor.scan(model, zoo.data(), classify, steps=1)
    assert first_error(report) == ("broken", "OP006", "front.0")


MODEL_FILE = """
from tests import zoo
from tests.gpu.models import Split, classify as loss

def build_model():
    return Split()

def batches():
    return zoo.data()
"""


@pytest.fixture
def bench(cli, monkeypatch):
    # A simulated card would take minutes over a product that fills a real one.
    monkeypatch.setitem(device._MATRIX_SIZES, "cuda", 64)
    monkeypatch.setattr("fp16doctor.bench.sweep._MOST_STEPS_A_TURN", 1)

    def run(source, *options):
        Path("model.py").write_text(source)
        result = cli("bench", "model.py", "--json", "bench.json", *options)
        assert result.exit_code == 0, result.output
        return json.loads(Path("bench.json").read_text())["results"]

    return run


def test_bench_times_each_mode_of_a_split_model_and_reads_its_fullest_card(bench):
    wide = "    model = Split()\n    model.back[4] = zoo.nn.Linear(64, 2**12, device=model.back[4].weight.device)\n"
    rows = bench(MODEL_FILE.replace("    return Split()", wide + "    return model"), "--batch-sizes", "8")
    statuses = {row["mode"]: row["status"] for row in rows}
    assert {statuses[mode] for mode in ("fp32", "autocast", "master", "memory-efficient")} == {"ok"}
    # The wide layer's weights, their gradients and Adam's two moments, at four bytes each.
    assert rows[0]["peak_bytes"] > 64 * 2**12 * 4 * 4


def test_bench_goes_on_after_a_batch_that_does_not_fit(bench):
    greedy = "\ndef loss(model, batch, stock=loss):\n    zoo.torch.empty(2**45 * (len(batch[0]) > 8), device='cuda')\n"
    rows = bench(MODEL_FILE + greedy + "    return stock(model, batch)\n", "--batch-sizes", "8,16")
    assert [row["status"] for row in rows if row["mode"] == "autocast"] == ["ok", "out-of-memory"]


def test_check_gpu_compares_every_probe_and_finds_torchs_own_autocast_alike(cli):
    lines = cli("check-gpu", "--device", models.last_card()).stdout.splitlines()
    assert torch.cuda.get_device_name() in lines[0]
    rows = {line.split("|")[1].strip(): line for line in lines if line.startswith("| ")}
    assert set(probes.PROBES) <= set(rows)
    casts = [row for name, row in rows.items() if name.endswith(("narrows", "widens"))]
    assert casts
    assert not [row for row in casts if "differs" in row]


@pytest.mark.parametrize("command", ["check-gpu", "scan", "tune", "bench"])
def test_a_build_with_no_kernels_for_the_card_is_named(cli, monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_990"])
    result = cli(command, *([] if command == "check-gpu" else [zoo.CASES / "silent_norm.py"]))
    assert (result.exit_code, "no kernels for the card" in result.stderr) == (2, True)
