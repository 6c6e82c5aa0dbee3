"""No map turns a stored value into infinity."""

import copy

import pytest
import torch
from torch import nn

import fp16doctor
from tests import zoo


class Standardise(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.register_buffer("mean", torch.full((32,), mean))

    def forward(self, x):
        return x * (self.mean / self.mean.abs().max())


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList([nn.Parameter(torch.full((32,), 1e6))])

    def forward(self, x):
        return x * self.gains[0] / 1e6


def wide_norm():
    norm = nn.BatchNorm1d(32)
    norm.running_var.fill_(1e6)
    nn.init.constant_(norm.weight, 1e3)
    return norm


def loud_layer():
    layer = nn.Linear(32, 32)
    layer.weight.data[0, 0] = -2e5
    return nn.Sequential(layer, nn.Tanh())


PARTS = {
    "statistics": wide_norm,
    "weight": loud_layer,
    "buffer": lambda: Standardise(3e5),
    "negative buffer": lambda: Standardise(-3e5),
    "parameter list": Listed,
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("mode", ["inference", "master", "memory-efficient"])
def test_a_module_whose_values_do_not_fit_stays_in_fp32(apply, mode, part):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), PARTS[part](), nn.Linear(32, 8)).eval(), next(zoo.data())[0]
    exact = copy.deepcopy(model)
    precision = apply(model, {"schema": 2, "mode": mode})
    assert zoo.relative_error(model(x).detach(), exact(x).detach()) < 3e-3
    assert (model[0].weight.dtype, model[2].weight.dtype) == (torch.float16, torch.float16)
    precision.remove()
    torch.testing.assert_close(model.state_dict(), exact.state_dict(), rtol=1e-3, atol=1e-6)


def test_the_log_names_the_value_that_kept_a_module_in_fp32(apply, caplog):
    apply(nn.Sequential(wide_norm()), {"schema": 2, "mode": "inference"})
    assert "0 stays in FP32: its running_var reaches 1,000,000" in caplog.text


class Masked(nn.Linear):
    def __init__(self, fill):
        super().__init__(32, 32)
        self.register_buffer("mask", torch.full((32, 32), fill).triu(1))

    def forward(self, x):
        return (super().forward(x) + self.mask).softmax(-1)


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_a_mask_costs_no_fp32_and_comes_back_as_it_was(apply, fill):
    model, x = Masked(fill), next(zoo.data())[0]
    exact = copy.deepcopy(model)
    precision = apply(model, {"schema": 2, "mode": "inference"})
    assert (model.weight.dtype, torch.equal(model.mask.isfinite(), exact.mask.isfinite())) == (torch.float16, True)
    assert zoo.relative_error(model(x).detach(), exact(x).detach()) < 3e-3
    precision.remove()
    assert torch.equal(model.mask, exact.mask)


@pytest.mark.parametrize("mode", ["inference", "master"])
def test_a_later_checkpoint_that_does_not_fit_is_refused_and_loads_nothing(apply, mode):
    model, loud = nn.Sequential(nn.Linear(32, 32), nn.Tanh()), loud_layer().state_dict()
    precision = apply(model, {"schema": 2, "mode": mode})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(fp16doctor.InputError, match=r"0\.weight reaches 200,000"):
        model.load_state_dict(loud)
    assert all(torch.equal(before[name], tensor) for name, tensor in model.state_dict().items())
    precision.remove()
    model.half().load_state_dict(loud)


def test_a_mask_in_a_later_checkpoint_stays_finite(apply):
    model = Masked(-1.0)
    apply(model, {"schema": 2, "mode": "inference"})
    model.load_state_dict(Masked(-1e9).state_dict())
    assert model.mask.min() == -65504
