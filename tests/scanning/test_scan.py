import copy
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp16doctor
from tests import zoo


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    rest: dict


class Awkward(nn.Module):
    """In-place ops, nested outputs, keyword arguments, reuse, frozen weights, state and three random generators."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.frozen, self.twice, self.head = (
            nn.Linear(32, 32).requires_grad_(False),
            nn.Linear(32, 32),
            nn.Linear(32, 8),
        )
        self.alias, self.relu, self.norm = self.twice, nn.ReLU(inplace=True), nn.BatchNorm1d(32)
        self.calls, self.reentrant = 0, reentrant

    def forward(self, *, x):
        self.calls += 1
        h = self.relu(self.twice(self.frozen(x))) * (1 + random.random() + np.random.rand() + self.calls % 2)
        h = checkpoint(self.alias, h + torch.randn_like(h), use_reentrant=self.reentrant)
        return Pair(self.head(self.norm(h)), {"hidden": (h, None)})


def awkward_loss(model, batch):
    return nn.functional.cross_entropy(model(x=batch.pop("x")).first, batch["label"])


def dicts(count=None):
    return [{"x": x, "label": label} for x, label in zoo.data(count)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_awkward_healthy_model_is_safe_and_each_call_is_counted_once(reentrant):
    torch.manual_seed(0)
    report = fp16doctor.scan(Awkward(reentrant), dicts(4), awkward_loss, steps=4)
    modules = {module.name: module for module in report.modules}
    assert report.verdict == "safe"
    assert modules["twice"].activation.count == modules["twice"].gradient.count == 4 * 2 * 32 * 32
    assert modules[""].activation.count == 4 * (32 * 8 + 32 * 32)
    assert modules["frozen"].weight_gradient.max is None


def test_ranges_are_those_of_an_fp32_run():
    model, (x, label) = zoo.mlp(), next(zoo.data())
    report = fp16doctor.scan(model, [(x, label)], zoo.classify, steps=1)
    hidden = model[0](x)
    hidden.retain_grad()
    nn.functional.cross_entropy(model[1:](hidden), label).backward()
    first = report.modules[1]
    assert first.activation.max == hidden.abs().max()
    assert first.gradient.max == hidden.grad.abs().max()
    assert first.weight_gradient.max == max(weight.grad.abs().max() for weight in model[0].parameters())


@pytest.mark.parametrize("mode", ["autocast", "master"])
@pytest.mark.parametrize("fails_at", [None, 7])
def test_the_model_is_left_exactly_as_it_was_found(mode, fails_at):
    model = Awkward().eval()
    model.head.weight.grad = torch.ones(8, 32)
    before, calls, random_state = copy.deepcopy(model.state_dict()), itertools.count(), torch.get_rng_state()

    def loss(model, batch):
        if next(calls) == fails_at:
            raise KeyboardInterrupt
        return awkward_loss(model, batch)

    options = {"mode": mode, "precision_map": {"schema": 1, "mode": mode, "modules": {"head": "fp32"}}}
    try:
        fp16doctor.scan(model, dicts(8), loss, build_optimizer=lambda m: torch.optim.SGD(m.parameters(), 1), **options)
    except KeyboardInterrupt:
        assert fails_at
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.calls, type(model.head), any(each.training for each in model.modules())) == (0, nn.Linear, False)
    assert torch.equal(model.head.weight.grad, torch.ones(8, 32))
    assert model.twice.weight.grad is None
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not nn.modules.module._global_forward_hooks
    assert not torch.is_autocast_enabled("cpu")


def test_a_model_that_arrives_in_eval_mode_is_scanned_as_it_trains():
    modes = set()

    def loss(model, batch):
        modes.add(model[0].training)
        return zoo.classify(model, batch)

    fp16doctor.scan(zoo.mlp().eval(), zoo.data(), loss, steps=1)
    assert modes == {True}


@pytest.mark.parametrize("name", ["healthy_convnet", "healthy_transformer", "tiny_gradients"])
def test_real_steps_are_faithful_at_both_ends_of_the_window_and_fail_well_outside(name, apply):
    window, case = zoo.scan_case(name).loss_scale, zoo.case(name)
    torch.manual_seed(0)
    model, batch = case.build_model(), next(case.batches())

    def gradient(region, scale):
        model.zero_grad()
        torch.manual_seed(1)
        with region():
            loss = case.loss(model, batch)
        (loss.float() * scale).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()]) / scale

    wanted, region = gradient(torch.enable_grad, 1.0), apply(model).autocast
    assert zoo.relative_error(gradient(region, window.min), wanted) < 0.1
    assert zoo.relative_error(gradient(region, window.max), wanted) < 0.1
    assert zoo.relative_error(gradient(region, window.min / 256), wanted) > 0.1
    assert not gradient(region, window.max * 16).isfinite().all()


def test_one_scan_names_every_overflow_and_no_layer_that_passes_one_on():
    torch.manual_seed(0)
    model = nn.Sequential(zoo.Loud(), nn.Linear(32, 32), zoo.Loud(1), nn.LayerNorm(32), zoo.Loud(), nn.Linear(32, 8))
    report = fp16doctor.scan(model, zoo.data(), zoo.classify)
    assert [(finding.module, finding.op) for finding in report.findings] == [("0", "mul"), ("4", "mul")]


class Gains(nn.Module):
    """Two layers, each of which overflows on the batches that say so."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, first_gain, second_gain):
        hidden = nn.functional.layer_norm(self.first(x * first_gain), (8,))
        return self.second(hidden * second_gain)


def test_a_layer_that_first_overflows_behind_a_known_fault_is_named_too():
    torch.manual_seed(0)
    model, x = Gains(), torch.ones(4, 8)
    for layer in (model.first, model.second):
        layer.weight.data.normal_(std=50.0)
    batches = [(x, 1e3, 1.0), (x, 2e3, 1.0), (x, 1e3, 1e4), (x, 1e3, 1.0)]
    report = fp16doctor.scan(model, batches, lambda model, batch: model(*batch).mean(), steps=4)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    assert [(finding.module, finding.step) for finding in errors] == [("first", 0), ("second", 2)]
    assert errors[0].values["peak"] == pytest.approx(float(model.first(x * 2e3).detach().abs().max()), rel=0.01)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_buffer_that_a_known_overflow_poisons_on_a_later_batch_is_named(in_place):
    model = nn.Linear(8, 8)
    model.weight.data.fill_(50.0)
    model.register_buffer("mean", torch.zeros(()))

    def loss(model, updates):
        value = model(torch.full((4, 8), 1e3)).float().mean()
        if updates:
            model.mean = model.mean.add_(value.detach()) if in_place else model.mean + value.detach()
        return value

    report = fp16doctor.scan(model, [False, True], loss, steps=2)
    assert [(finding.code, finding.step) for finding in report.findings] == [("OV002", 0), ("DT001", 1)]


class FusedDropout(nn.Dropout):
    """The op that dropout is on a GPU."""

    def forward(self, x):
        return torch.native_dropout(x, self.p, True)[0]


@pytest.mark.parametrize("dropout", [nn.Dropout, FusedDropout])
def test_an_overflow_inside_dropout_is_blamed_on_the_layer_before_it(dropout):
    model = nn.Sequential(nn.Linear(32, 8), dropout(0.2), nn.LayerNorm(8))
    nn.init.constant_(model[0].bias[:1], 60_000)
    report = fp16doctor.scan(model, zoo.data(), zoo.classify)
    assert [(finding.code, finding.module) for finding in report.findings] == [("OV002", "0")]
    assert "after dropout" in report.findings[0].message


def test_a_compiled_model_is_scanned_under_its_bare_names():
    report = fp16doctor.scan(torch.compile(zoo.loud_net()), zoo.data(), zoo.classify, steps=1, mode="master")
    assert report.findings[0].module == "0"


def test_results_print_well_and_say_when_the_batches_ran_out():
    report = fp16doctor.scan(zoo.loud_net(), zoo.data(3), zoo.classify)
    assert str(report).startswith("broken")
    assert "batches() ended after 3 of 8 steps" in repr(report)
    assert report._repr_html_().startswith("<iframe")


@pytest.mark.parametrize("mode", ["master", "memory-efficient"])
def test_half_weight_modes_put_norms_and_sums_at_risk_too(mode):
    assert zoo.scan_case("healthy_promoted", mode=mode).verdict == "safe"

    class Total(nn.Module):
        def forward(self, x):
            return x / (x.abs() * 9000).sum(-1, keepdim=True).log()

    model = nn.Sequential(*zoo.mlp()[:1], Total(), nn.Linear(64, 8))
    assert fp16doctor.scan(model, zoo.data(), zoo.classify).exit_status() == 0
    first = fp16doctor.scan(model, zoo.data(), zoo.classify, mode=mode).findings[0]
    assert (first.severity, first.module, first.op) == ("error", "1", "sum")


def test_the_cast_back_to_fp16_weights_is_checked():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8), nn.LayerNorm(8))
    nn.init.constant_(model[0].bias, 1e5)
    kept = {"schema": 1, "mode": "master", "modules": {"0": "fp32"}}
    first = fp16doctor.scan(model, zoo.data(), zoo.classify, precision_map=kept).findings[0]
    assert (first.code, first.module) == ("OV003", "1")


def test_a_lost_bound_is_named_though_only_a_later_lines_gradient_fails():
    class Angle(nn.Module):
        def forward(self, x):
            cosine = (x * 6).tanh().clamp(-1 + 1e-5, 1 - 1e-5)
            return cosine.acos()

    report = fp16doctor.scan(nn.Sequential(nn.Linear(32, 32), Angle(), *zoo.mlp()), zoo.data(), zoo.classify)

    at_bound = torch.ones((), requires_grad=True)
    at_bound.clamp(-1, 1).backward()
    if at_bound.grad:
        first = report.findings[0]
        assert (first.code, first.phase, first.op, "clamp" in first.source) == ("CN003", "backward", "clamp", True)
    else:
        # From torch 2.14, clamp passes no gradient at its bound, so the infinite one goes no further.
        assert report.verdict == "safe"


def test_a_norm_whose_gradient_forces_the_scale_down_is_named_in_place_of_what_flushes():
    class Normalise(nn.Module):
        def forward(self, x):
            return nn.functional.normalize(x)

    model = nn.Sequential(nn.Linear(32, 32, bias=False), Normalise(), *zoo.mlp())
    padded = [(x.index_fill(0, torch.tensor(0), 0), label) for x, label in zoo.data(4)]
    first = fp16doctor.scan(model, padded, zoo.classify).findings[0]
    assert (first.code, first.module, first.op) == ("LS005", "1", "div")
