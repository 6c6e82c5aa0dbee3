"""Loops made of the features that people use, each run with catch and with stock AMP, and compared bit for bit."""

import copy
import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import fp16doctor
from fp16doctor.emulation.switch import cuda_numerics
from tests import zoo

pytestmark = pytest.mark.filterwarnings("ignore:.*FP16 will be slower")
STEPS = 36
# High enough to overflow at the start, and growing fast enough to overflow again every few steps.
SCALER = {"init_scale": 2.0**20, "growth_interval": 3}


@dataclass(frozen=True)
class Features:
    seed: int
    accumulation: int
    clipping: bool
    penalty_every: int
    hooks: bool
    mutable_arguments: bool
    continue_every: int
    two_optimizers: bool
    evaluation: bool
    resume_at: int


features = st.builds(
    Features,
    seed=st.integers(0, 999),
    accumulation=st.sampled_from([1, 2, 5]),
    penalty_every=st.sampled_from([0, 1, 4]),
    continue_every=st.sampled_from([0, 2, 7]),
    resume_at=st.sampled_from([0, 2, 17]),
)


class Net(nn.Module):
    """It has each kind of state that a replay could disturb."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(32, 8)
        self.calls, self.extra_losses = 0, []

    def forward(self, x, cache=None):
        self.calls += 1
        hidden = self.body(x * random.uniform(0.9, 1.1))
        self.extra_losses.append(hidden.float().square().mean())
        if cache is not None:
            cache["keys"].append(hidden.detach().sum().item())
            cache["count"] += 1
        return self.head(hidden)


class Run:
    """`catch` is None for stock AMP."""

    def __init__(self, loop, catch):
        self.loop, self.model, self.precision = loop, Net(), None
        self.cache = {"keys": [], "count": torch.zeros(())} if loop.mutable_arguments else None
        self.log = []
        parts = [self.model.body, self.model.head] if loop.two_optimizers else [self.model]
        self.optimizers = [torch.optim.AdamW(part.parameters(), 1e-2) for part in parts]
        if catch is None:
            self.scaler = torch.amp.GradScaler("cpu", **SCALER)
            self.autocast = lambda: torch.autocast("cpu", torch.float16)
        else:
            self.precision = fp16doctor.apply(self.model, {"schema": 1, "scaler": SCALER}, catch=catch)
            self.scaler, self.autocast = self.precision.scaler, self.precision.autocast
        if loop.hooks:
            self.model.register_forward_pre_hook(lambda *_: self.log.append("before"))
            self.model.head.register_forward_hook(lambda *_: self.log.append("after"))
            self.model.head.weight.register_hook(lambda _: self.log.append("gradient"))

    def loss(self, step, x, label):
        x = x.clone().requires_grad_()
        with self.autocast():
            logits = self.model(x, self.cache)
            loss = F.cross_entropy(logits, label) + 0.01 * sum(self.model.extra_losses)
        self.model.extra_losses.clear()
        if self.loop.penalty_every and step % self.loop.penalty_every == 0:
            (slope,) = torch.autograd.grad(self.scaler.scale(logits.float().mean()), x, create_graph=True)
            loss = loss + (slope / self.scaler.get_scale()).square().sum()
        return loss

    def step(self, step, batches):
        for _ in range(self.loop.accumulation):
            loss = self.loss(step, *next(batches))
            if self.loop.continue_every and step % self.loop.continue_every == 1:
                return
            self.scaler.scale(loss / self.loop.accumulation).backward()
        for optimizer in self.optimizers:
            if self.loop.clipping:
                self.scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.log.append(self.scaler.get_scale())
        if self.loop.evaluation and step % 3 == 0:
            with torch.no_grad(), self.autocast():
                self.log.append(self.model.eval()(next(batches)[0], self.cache).float().sum().item())
            self.model.train().extra_losses.clear()

    def resumed(self, catch):
        again = Run(self.loop, catch)
        for old, new in zip(self.stateful(), again.stateful(), strict=True):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
        again.log[:], again.cache, again.model.calls = self.log, self.cache, self.model.calls
        self.close()
        return again

    def stateful(self):
        return [self.model, self.scaler, *self.optimizers]

    def close(self):
        if self.precision is not None:
            assert self.precision.stats()["promotions"] == 0
            self.precision.remove()


def all_that_the_user_can_see(loop, catch):
    torch.manual_seed(loop.seed)
    random.seed(loop.seed)
    batches = zoo.data(seed=loop.seed)
    with cuda_numerics():
        run = Run(loop, catch)
        for step in range(STEPS):
            run = run.resumed(catch) if step == loop.resume_at > 0 else run
            run.step(step, batches)
        run.close()
    tensors = [run.model.state_dict(), [one.state_dict()["state"] for one in run.optimizers], torch.get_rng_state()]
    return tensors, [run.log, run.model.calls, str(run.cache), random.getstate()]


def assert_catch_cannot_be_told_from_stock_amp(loop, catch):
    (wanted_tensors, wanted), (tensors, plain) = (all_that_the_user_can_see(loop, way) for way in (None, catch))
    scales = [entry for entry in wanted[0] if isinstance(entry, float)]
    assert scales != sorted(scales), "the loop never overflowed, so it shows little"
    assert plain == wanted
    torch.testing.assert_close(tensors, wanted_tensors, rtol=0, atol=0)


PLAIN = Features(
    seed=0,
    accumulation=1,
    clipping=False,
    penalty_every=0,
    hooks=False,
    mutable_arguments=False,
    continue_every=0,
    two_optimizers=False,
    evaluation=False,
    resume_at=0,
)
# Hooks, mutable arguments and evaluation are where a replay or a traced step would show.
WATCHFUL = replace(PLAIN, hooks=True, mutable_arguments=True, evaluation=True)
EVERYTHING = replace(
    WATCHFUL, accumulation=2, clipping=True, penalty_every=4, continue_every=7, two_optimizers=True, resume_at=17
)


@pytest.mark.parametrize(
    ("loop", "catch"),
    [
        (PLAIN, True),
        (EVERYTHING, True),
        (replace(EVERYTHING, seed=1, accumulation=1, penalty_every=1, resume_at=2), "warn"),
        (replace(WATCHFUL, seed=2, accumulation=5, continue_every=2), "raise"),
    ],
)
def test_a_healthy_loop_cannot_tell_catch_from_stock_amp(loop, catch):
    assert_catch_cannot_be_told_from_stock_amp(loop, catch)


@pytest.mark.long
# Shrinking a failure would take minutes.
@settings(max_examples=25, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(features, st.sampled_from([True, "warn", "raise"]))
def test_nor_can_any_mix_of_features(loop, catch):
    assert_catch_cannot_be_told_from_stock_amp(loop, catch)
