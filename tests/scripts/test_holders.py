"""A module that only holds the model is a part of the loop, and has no part in a map's names."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp16doctor
from tests import zoo

LOOP = """
import copy, torch, torch.nn.functional as F
from torch import nn
from tests import zoo
class Around(nn.Module):
    def __init__(self, net, **others):
        super().__init__()
        self.net = net
        for name, other in others.items():
            setattr(self, name, other)
class Task(Around):
    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y)
class Squares(Around):
    def forward(self, x, y):
        return self.net(x).float().square().mean()
class Normalised(Around):
    def forward(self, x):
        return self.net(x / x.std())
class TwoTowers(Around):
    def forward(self, x, y):
        return F.cross_entropy(self.net(x) + self.other(x), y)
net = zoo.loud_net()
{setup}
optimizer, scaler = torch.optim.SGD(outer.parameters(), 0.01), torch.amp.GradScaler("cuda", 64.0)
for x, y in zoo.data(6):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = {call}
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print("finite", bool(loss.isfinite()))
"""
ACCELERATE = """
import torch
from accelerate import Accelerator
from torch import nn
from tests import zoo
class Pairs(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.temperature = encoder, nn.Parameter(torch.tensor(1e-6))
    def forward(self, x):
        # Accelerate's autocast has ended, so this product is in FP32.
        codes = 500 * self.encoder(x)
        return (codes @ codes.T).mean() * self.temperature
accelerator = Accelerator(mixed_precision="fp16")
pairs = Pairs(accelerator.prepare(zoo.loud_net()))
optimizer = accelerator.prepare(torch.optim.SGD(pairs.encoder.parameters(), 1e-3))
for x, _ in zoo.data(6):
    optimizer.zero_grad()
    accelerator.backward(value := pairs(x))
    optimizer.step()
print("finite", bool(value.isfinite()))
"""
FABRIC = """
import lightning, torch
from tests import zoo
fabric, net = lightning.Fabric(precision="16-mixed"), zoo.loud_net()
model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.01))
for batch in zoo.data(6):
    optimizer.zero_grad()
    fabric.backward(loss := zoo.classify(model, batch))
    optimizer.step()
print("finite", bool(loss.isfinite()))
"""


def write_loop(setup, call="outer(x, y)"):
    Path("train.py").write_text(LOOP.format(setup=setup, call=call))


def write_map(modules):
    Path("map.json").write_text(json.dumps({"schema": 1, "modules": modules}))


@pytest.mark.parametrize(
    ("setup", "call", "named"),
    [
        ("outer = Task(net)", "outer(x, y)", "0"),
        ("outer = Task(net)", "outer.forward(x, y)", "0"),
        ("outer = Squares(net)", "outer(x, y)", "0"),
        ("outer = Task(net, average=copy.deepcopy(net))", "outer(x, y)", "0"),
        # These are networks in their own right.
        ("outer = Task(net); del net", "outer(x, y)", "net.0"),
        ("outer = Normalised(net)", "F.cross_entropy(outer(x), y)", "net.0"),
        ("other = zoo.loud_net(gain=1.0); outer = TwoTowers(net, other=other)", "outer(x, y)", "net.0"),
    ],
)
def test_a_fault_is_named_from_the_network(cli, setup, call, named):
    write_loop(setup, call)
    cli("scan", "--steps", 2, "--json", "report.json", "train.py")
    assert json.loads(Path("report.json").read_text())["findings"][0]["module"] == named


def test_tunes_map_names_the_network_and_cures_the_script(cli):
    write_loop("outer = Task(net)")
    assert cli("tune", "--steps", 2, "train.py").exit_code == 0
    assert json.loads(Path("precision_map.json").read_text())["modules"]["0"] == "fp32"
    assert "finite True" in cli("run", "--map", "precision_map.json", "train.py").output


@pytest.mark.parametrize("call", ["outer(x, y)", "outer.forward(x, y)"])
@pytest.mark.parametrize(("entry", "is_cured"), [("net.0", True), ("Task.net.0", True), ("net.1", False)])
def test_a_map_that_names_modules_through_the_holder_still_acts(cli, call, entry, is_cured):
    write_loop("outer = Task(net)", call)
    write_map({entry: "fp32"})
    assert f"finite {is_cured}" in cli("run", "--map", "map.json", "train.py").output


@pytest.mark.parametrize(("source", "through"), [(ACCELERATE, "encoder.0"), (FABRIC, None)], ids=["loss", "fabric"])
@pytest.mark.slow
def test_a_trainers_autocast_is_found_inside_a_holder(command, monkeypatch, source, through):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("train.py").write_text(source)
    tuning = command("tune", "--steps", 2, "train.py")
    assert tuning.returncode == 0, tuning.stdout + tuning.stderr
    tuned = json.loads(Path("precision_map.json").read_text())
    assert ([name for name, kept in tuned["modules"].items() if kept == "fp32"], tuned["loss"]) == (["0"], "fp16")
    write_map({through or "0": "fp32"})
    assert "finite True" in command("run", "--map", "map.json", "train.py").stdout


class Objective(nn.Module):
    def __init__(self, net, reference=None):
        super().__init__()
        self.net, self.reference = net, reference

    def forward(self, x, label):
        loss = F.cross_entropy(logits := self.net(x), label)
        return loss if self.reference is None else loss + F.mse_loss(logits, self.reference(x))


@pytest.mark.parametrize(("has_reference", "named"), [(False, "0"), (True, "net.0")])
def test_a_notebooks_map_can_be_applied_to_the_holder(apply, has_reference, named):
    net = zoo.loud_net()
    objective = Objective(net, zoo.loud_net(gain=1.0).requires_grad_(False) if has_reference else None)
    with fp16doctor.capture(steps=4) as steps:
        for batch in zoo.data():
            objective(*batch).backward()
    precision_map = fp16doctor.tune(steps, steps=2).map
    assert precision_map.modules[named] == "fp32"
    with apply(objective, precision_map).autocast():
        assert torch.isfinite(objective(*next(zoo.data())))
