import json
from pathlib import Path

import torch

from fp16doctor.bench import sweep
from fp16doctor.bench.batches import resized
from fp16doctor.bench.memory import MemoryMeter

MODEL = """
import torch
from torch import nn
from fp16doctor.emulation.switch import is_emulating
def build_model():
    return nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Linear(128, 128))
def batches():
    return [{"x": torch.randn(4, 128)}]
def loss(model, batch):
    assert not is_emulating()
    if len(batch["x"]) > 8:
        torch.empty(2**60, dtype=torch.int8)
    return model(batch["x"]).float().square().mean()
"""


def test_every_mode_is_timed_natively_and_running_out_of_memory_is_a_result(cli):
    Path("model.py").write_text(MODEL)
    Path("map.json").write_text('{"schema": 1, "modules": {"1": "fp32"}}')
    result = cli(
        "bench", "model.py", "--map", "map.json", "--batch-sizes", "1,8,64", "--json", "bench.json", "--device", "cpu"
    )
    data = json.loads(Path("bench.json").read_text())
    rows = {(row["mode"], row["batch_size"]): row for row in data["results"]}
    assert result.exit_code == 0
    assert " ".join(result.stdout.split()).endswith(data["recommendation"]["summary"])
    assert all(
        rows[mode, 8]["step_ms"] > 0 for mode in ("fp32", "bf16", "autocast", "map", "master", "memory-efficient")
    )
    assert [rows["fp32", size]["status"] for size in (1, 8, 64)] == ["failed", "ok", "out-of-memory"]
    assert rows["tf32", 8]["status"] == "unsupported"
    # Weights, gradients and Adam's two moments.
    assert rows["fp32", 8]["peak_bytes"] > 16 * 2 * 128 * 128


def test_timings_that_do_not_fit_name_the_option_that_limits_them(cli, monkeypatch):
    Path("model.py").write_text(MODEL)
    monkeypatch.setattr(sweep._Sweep, "_seconds_left", lambda _: 0.0)
    shown = " ".join(cli("bench", "model.py", "--timeout", 5).stdout.split())
    assert "did not fit in the 5 s that --timeout allows." in shown


def test_bad_batch_sizes_are_refused(cli):
    assert cli("bench", "model.py", "--batch-sizes", "8,x").exit_code == 2


def test_resizing_touches_only_tensors_with_the_batch_dimension():
    batch = resized({"x": torch.arange(3), "y": torch.ones(3, 2), "table": torch.ones(7), "name": "a"}, 5)
    assert (batch["x"].tolist(), batch["y"].shape, batch["table"].shape) == ([0, 1, 2, 0, 1], (5, 2), (7,))


def test_the_meter_counts_live_bytes_once():
    held = torch.ones(1000)
    with MemoryMeter([held, held[:10]]) as meter:
        for _ in range(3):
            (held * 2).view(10, -1)
    assert meter.peak == 8000
