"""A loss that bypasses a gradient factor is refused before it moves a weight, and no other loss is."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp16doctor
from tests import zoo

ENTRIES = {"rescale": {"block": {"gradient": 256}}, "scaler": {"init_scale": 1}}
WAYS = [
    "eager",
    "backend eager",
    "compiled",
    "graph break",
    "block alone",
    "checkpoint",
    pytest.param("inductor", marks=pytest.mark.slow),
]


class Block(nn.Module):
    """Tensors leave it through an attribute and a list, and may enter through another attribute."""

    def __init__(self):
        super().__init__()
        self.main, self.router = nn.Linear(32, 8), nn.Linear(32, 4)
        self.context, self.gates, self.way = 0, [], "eager"

    def forward(self, x):
        gates = checkpoint(self.router, x, use_reentrant=False) if self.way == "checkpoint" else self.router(x)
        self.balance = gates.float().square().mean()
        self.gates.append(gates[:2])
        if self.way == "graph break":
            torch._dynamo.graph_break()
        return self.main(x + self.context)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.block, self.norm = nn.Linear(32, 32), Block(), nn.BatchNorm1d(8)
        self.features = []
        self.block.main.register_forward_hook(lambda module, args, output: self.features.append(output))

    def forward(self, x):
        return self.norm(self.block(self.stem(x)))


def called(model, way):
    torch.compiler.reset()
    model.block.way = way
    if way == "block alone":
        model.block = torch.compile(model.block, backend="aot_eager")
    if way in ("eager", "block alone"):
        return model
    return torch.compile(model, backend={"backend eager": "eager", "inductor": "inductor"}.get(way, "aot_eager"))


def loss_of(model, call, door=None):
    block = getattr(model.block, "_orig_mod", model.block)
    block.gates.clear()
    model.features.clear()
    block.context = 2 * model.stem.bias if door == "in" else 0
    loss = zoo.classify(call, next(zoo.data()))
    return loss + {"attribute": block.balance, "list": block.gates[0], "hook": model.features[0]}.get(door, loss).mean()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("door", ["attribute", "list", "hook", "in"])
def test_a_loss_is_refused_at_the_step_where_it_first_bypasses_a_factor(apply, way, door):
    exact, model = Net(), Net()
    precision = apply(model, ENTRIES)
    call = called(model, way)
    loss_of(exact, exact).backward()
    for _ in range(6):
        model.zero_grad()
        with precision.autocast():
            loss = loss_of(model, call)
        precision.scaler.scale(loss).backward()
    assert zoo.relative_error(model.stem.weight.grad, exact.stem.weight.grad) < 0.01
    with precision.autocast():
        loss = loss_of(model, call, door)
    with pytest.raises(fp16doctor.InputError, match="wrong by 256×"):
        precision.scaler.scale(loss)


@pytest.mark.parametrize("way", ["backend eager", "compiled"])
def test_one_model_is_not_refused_for_the_factor_of_another(apply, way):
    for entries in (ENTRIES, {"scaler": {"init_scale": 1}}):
        exact, model = Net(), Net()
        precision, door = apply(model, entries), None if entries is ENTRIES else "attribute"
        with precision.autocast():
            loss = loss_of(model, called(model, way if entries is ENTRIES else "compiled"), door)
        precision.scaler.scale(loss).backward()
        loss_of(exact, exact, door).backward()
        assert zoo.relative_error(model.stem.weight.grad, exact.stem.weight.grad) < 0.01
