"""Toy models, and the few lines of a training loop, for every test to share."""

import itertools
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from fp16doctor.diagnosis.engine import diagnose
from fp16doctor.diagnosis.selection import choose
from fp16doctor.replay.step_runner import Settings
from fp16doctor.scanning.scan import profile
from fp16doctor.workload import sources

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())
HEALTHY = [name for name, expected in EXPECTED.items() if expected["verdict"] == "safe"]


def case(name):
    return SimpleNamespace(**runpy.run_path(str(CASES / f"{name}.py")))


def workload(name):
    return sources.load(sources.Source(str(CASES / f"{name}.py")))


def scan_case(name, precision_map=None, mode=None, device="cpu"):
    mode = mode or EXPECTED[name].get("mode", "autocast")
    settings = Settings(EXPECTED[name].get("steps", 8), device=device)
    return diagnose(profile(workload(name), settings, precision_map, mode), choose())


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))


def data(count=None, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for _ in itertools.islice(itertools.count(), count):
        x = torch.randn(32, 32, generator=generator)
        yield x, x[:, :8].argmax(-1)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


class Loud(nn.Module):
    """Its own product overflows FP16 once `gain` is large. Its child never does."""

    def __init__(self, gain=600.0, width=32):
        super().__init__()
        self.inner = nn.Linear(width, width)
        self.gain = gain

    def forward(self, x):
        h = self.inner(x)
        return h + F.layer_norm((h * self.gain) * (h * self.gain), h.shape[-1:])


def loud_net(gain=600.0):
    torch.manual_seed(0)
    return nn.Sequential(Loud(gain), nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 8))


def train(model, precision, optimizer, batches, loss=classify):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        with precision.autocast():
            value = loss(model, batch)
        precision.scaler.scale(value).backward()
        precision.scaler.step(optimizer)
        precision.scaler.update()
        losses.append(float(value.detach()))
    return losses


def train_fp32(model, optimizer, batches, loss=classify):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        (value := loss(model, batch)).backward()
        optimizer.step()
        losses.append(float(value.detach()))
    return losses


def relative_error(got, wanted):
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())


def mean(values):
    return sum(values) / len(values)


def loud_llama():
    """One `down_proj` overflows."""
    import transformers

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": 20,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, mlp_bias=True))
    mlp = model.model.layers[1].mlp
    with torch.no_grad():
        mlp.up_proj.weight *= 300
        mlp.gate_proj.weight *= 300
        mlp.down_proj.weight *= 5000
    return model
