"""A layer under the user's own `autocast(enabled=False)` stays FP32, whatever the map says of it."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp16doctor
from fp16doctor.runtime import guards
from tests import zoo

PINNED = {"modules": {"": "fp32", "phase": "fp16", "head": "fp16"}}
GUARDS = {
    "cpu": lambda: torch.autocast("cpu", enabled=False),
    "cuda": lambda: torch.autocast("cuda", enabled=False),
    "float32": lambda: torch.autocast("cpu", torch.float32, enabled=False),
    "no cache": lambda: torch.autocast("cpu", enabled=False, cache_enabled=False),
}


class Clock(nn.Module):
    """The phase of a large timestep, which FP16 would ruin."""

    def __init__(self, guard=GUARDS["cpu"]):
        super().__init__()
        torch.manual_seed(0)
        self.phase, self.head = nn.Sequential(nn.Linear(1, 16)), nn.Linear(16, 4)
        self.guard, self.gain = guard, 1.0

    def forward(self, t):
        return self.head(self.waves(t)) * self.gain / self.gain

    def waves(self, t):
        with self.guard():
            return self.phase(t.float()).sin()


class CheckpointAroundGuard(Clock):
    def waves(self, t):
        return checkpoint(super().waves, t, use_reentrant=self.reentrant)


class CheckpointInsideGuard(Clock):
    def waves(self, t):
        with self.guard():
            return checkpoint(lambda t: self.phase(t).sin(), t, use_reentrant=self.reentrant)


def times():
    return torch.linspace(1e4, 2e4, 8)[:, None].requires_grad_()


def assert_only_the_head_is_rounded(model, region, call=None, tolerance=2e-3):
    exact = Clock()
    wanted = exact(times())
    wanted.sum().backward()
    with region:
        got = (model if call is None else call)(times())
    got.sum().backward()
    # No error at all would mean that the head had left FP16 too.
    assert 1e-5 < zoo.relative_error(got.detach(), wanted.detach()) < tolerance
    assert zoo.relative_error(model.phase[0].bias.grad, exact.phase[0].bias.grad) < tolerance


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize(
    "entries", [PINNED, {"loss": "fp32"}, PINNED | {"loss": "fp32"}, {"modules": {"phase": "fp32"}}]
)
def test_a_guard_holds_however_it_is_spelt(apply, entries, guard):
    model = Clock(GUARDS[guard])
    assert_only_the_head_is_rounded(model, apply(model, entries).autocast())


def test_a_guard_holds_in_bfloat16(apply):
    model = Clock()
    assert_only_the_head_is_rounded(model, apply(model, PINNED | {"dtype": "bf16"}).autocast(), tolerance=2e-2)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [CheckpointAroundGuard, CheckpointInsideGuard])
def test_a_guard_holds_when_a_checkpoint_recomputes(apply, kind, reentrant):
    model = kind()
    model.reentrant = reentrant
    assert_only_the_head_is_rounded(model, apply(model, PINNED).autocast())


def test_a_guard_holds_in_compiled_code_and_breaks_no_graph(apply):
    model = Clock()
    region = apply(model, PINNED).autocast()
    assert_only_the_head_is_rounded(model, region, torch.compile(model, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("guard", ["cpu", "cuda"])
@pytest.mark.parametrize("how", ["eagerly", "compiled", "in a checkpoint", "as a method", "with the script's AMP off"])
@pytest.mark.parametrize("mode", ["master", "inference"])
def test_a_guard_holds_among_fp16_weights(apply, mode, how, guard):
    model = (CheckpointAroundGuard if how == "in a checkpoint" else Clock)(GUARDS[guard])
    model.reentrant, exact = False, Clock().half().float()
    apply(model, {"schema": 2, "mode": mode})
    calls = {
        "compiled": lambda t: torch.compile(model, fullgraph=True, backend="aot_eager")(t),
        "as a method": lambda t: model.head(model.waves(t)),
        "with the script's AMP off": GUARDS[guard]()(model.__call__),
    }
    got, wanted = calls.get(how, model)(given := times()), exact(exactly := times())
    assert 1e-5 < zoo.relative_error(got.detach(), wanted.detach()) < 2e-3
    torch.autograd.backward([got.sum(), wanted.sum()])
    assert zoo.relative_error(given.grad, exactly.grad) < 2e-3


def test_a_guard_holds_after_catch_promotes_its_module(apply):
    model = Clock()
    precision, model.gain = apply(model, {"scaler": {"init_scale": 1}}, catch=True), 1e6
    zoo.train(model, precision, torch.optim.SGD(model.parameters(), 0.0), [times()], lambda model, t: model(t).sum())
    assert precision.map.modules == PINNED["modules"]
    model.zero_grad()
    assert_only_the_head_is_rounded(model, precision.autocast())


@pytest.fixture
def stock_autocast_afterwards():
    """A copy with no map in force patches autocast for the rest of the process."""
    users = guards.marking.users
    yield
    if guards.marking.users > users:
        guards.marking.__exit__()


@pytest.mark.filterwarnings("ignore:This CPU")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_guard_holds_in_a_copy_that_outlives_the_map(compiled, stock_autocast_afterwards):
    stock, model = dict(vars(torch.autocast)), Clock()
    precision = fp16doctor.apply(model, {"schema": 1} | PINNED)
    twin = copy.deepcopy(model)
    precision.remove()
    assert dict(vars(torch.autocast)) == stock
    call = torch.compile(twin, fullgraph=True, backend="aot_eager") if compiled else None
    assert_only_the_head_is_rounded(twin, torch.autocast("cpu", torch.float16), call)
