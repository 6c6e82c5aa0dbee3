"""What the runtime promises to leave alone, also when a step does go wrong."""

import gc
import subprocess
import sys
import weakref

import torch
import torch.nn.functional as F
from torch import nn

import fp16doctor
from fp16doctor.emulation.switch import cuda_numerics
from fp16doctor.recording import op_measurements
from tests import zoo

LOW_SCALE = {"scaler": {"init_scale": 64}}


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-3)


def test_a_replay_fires_no_hook_and_changes_no_argument_attribute_or_random_stream(apply):
    class Cache:
        def __init__(self):
            self.keys = []

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.drop, self.seen = zoo.loud_net(), nn.Dropout(), []

        def forward(self, x, cache):
            self.seen.append(len(x))
            cache.keys.append(self.drop(x))
            return self.net(x)

    model, cache, hooked = Net(), Cache(), []
    model.net[0].register_forward_hook(lambda *_: hooked.append(1))
    precision = apply(model, LOW_SCALE, catch=True)
    torch.manual_seed(5)
    zoo.train(model, precision, adam(model), zoo.data(3), lambda _, batch: model(batch[0], cache).float().mean())
    after = torch.get_rng_state()
    torch.manual_seed(5)
    for x, _ in zoo.data(3):
        model.drop(x)
    assert precision.map.modules["net.0"] == "fp32"
    assert (len(hooked), len(model.seen), len(cache.keys)) == (3, 3, 3)
    assert torch.equal(after, torch.get_rng_state())


def test_warn_leaves_a_failing_run_exactly_as_a_stock_scaler_does(apply, caplog):
    def run(make):
        model = zoo.loud_net(gain=1.0)
        precision, optimizer = make(model), adam(model)
        for step, batch in enumerate(zoo.data(12)):
            model[0].gain = 600.0 if step in (4, 5, 9) else 1.0
            zoo.train(model, precision, optimizer, [batch])
        return model.state_dict(), precision.scaler.get_scale()

    class Stock:
        def __init__(self, model):
            self.scaler = torch.amp.GradScaler("cpu", 64.0)
            self.autocast = lambda: torch.autocast("cpu", torch.float16)

    with cuda_numerics():
        wanted = run(Stock)
    got = run(lambda model: apply(model, LOW_SCALE, catch="warn"))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    assert got[1] == 8
    assert "mul in module 0" in caplog.text


def test_a_replay_that_does_not_fail_as_the_step_did_promotes_nothing(apply):
    model, outside = zoo.loud_net(gain=1.0), {"calls": 0}

    def fails_on_the_fourth_call(x):
        outside["calls"] += 1
        return x * (torch.nan if outside["calls"] == 4 else 1.0)

    model[3].forward = fails_on_the_fourth_call
    precision = apply(model, LOW_SCALE, catch=True)
    zoo.train(model, precision, adam(model), zoo.data(8))
    assert precision.stats() == {"scale": 32, "steps": 8, "skipped_steps": 1, "promotions": 0}


def test_an_error_of_ours_is_logged_once_and_neither_ends_the_run_nor_promotes(apply, caplog, monkeypatch):
    monkeypatch.setattr(op_measurements, "min_and_max", lambda _: 1 / 0)
    model = zoo.loud_net()
    precision = apply(model, LOW_SCALE, catch=True)
    zoo.train(model, precision, adam(model), zoo.data(5))
    assert precision.stats() == {"scale": 2, "steps": 5, "skipped_steps": 5, "promotions": 0}
    assert caplog.text.count("ZeroDivisionError") == 1


def test_a_model_that_takes_a_gradient_in_forward_survives_routine_overflows(apply):
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

        def forward(self, x):
            return torch.autograd.grad(self.energy(x.requires_grad_()).sum(), x, create_graph=True)[0]

    def run(catch):
        torch.manual_seed(0)
        model = Forces()
        precision = apply(model, {"scaler": {"init_scale": 2**30}}, catch=catch)
        zoo.train(model, precision, adam(model), zoo.data(20), lambda _, batch: F.mse_loss(model(batch[0]), batch[0]))
        return precision.stats()

    assert run(True) == run(False)
    assert 0 < run(True)["skipped_steps"] < 15


def test_memory_stays_flat_and_nothing_outlives_remove():
    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    model = zoo.loud_net()
    given = {"schema": 1, "scaler": {"init_scale": 2**16, "growth_interval": 2}}
    precision, optimizer = fp16doctor.apply(model, given, catch=True, emulate_cuda=True), adam(model)
    limit = torch._dynamo.config.recompile_limit
    zoo.train(model, precision, optimizer, zoo.data(20))
    before = live_tensors()
    zoo.train(model, precision, optimizer, zoo.data(40))
    assert (live_tensors(), precision.stats()["promotions"]) == (before, 1)
    weight = weakref.ref(model[1].weight)
    precision.remove()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert torch._dynamo.config.recompile_limit == limit
    del model, precision, optimizer
    gc.collect()
    assert weight() is None


def test_a_second_apply_replaces_the_first_even_if_its_result_was_dropped(apply):
    model = zoo.mlp()
    fp16doctor.apply(model, {"schema": 1, "mode": "master"}, emulate_cuda=True)
    gc.collect()
    apply(model).remove()
    assert model[0].weight.dtype == torch.float32


def test_importing_changes_no_global_state_and_does_not_start_cuda():
    code = """
import logging, warnings, torch, torch._dynamo

def state():
    hooks = torch.nn.modules.module._global_forward_hooks
    return list(warnings.filters), torch._dynamo.config.recompile_limit, dict(hooks), list(logging.root.handlers)

def refuse(*_):
    raise AssertionError("CUDA was started")

before = state()
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = refuse
import fp16doctor, fp16doctor.integrations.transformers
fp16doctor.apply
assert state() == before
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
