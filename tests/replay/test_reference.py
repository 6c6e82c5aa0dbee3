"""The FP32 run is FP32, repeats, and says so when it cannot."""

import functools
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp16doctor
from fp16doctor.errors import InternalError, UserCodeError
from fp16doctor.recording.ranges import RangeCollector
from tests import zoo


def scan(model, loss=zoo.classify, **options):
    return fp16doctor.scan(model, zoo.data(), loss, steps=2, device="cpu", **options)


def codes(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


def cast_by_hand(model, x):
    return model(x.half().float())


def under_cpu_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x)


def under_cuda_autocast(model, x):
    with torch.autocast("cuda"):
        return model(x)


@pytest.mark.parametrize("forward", [cast_by_hand, under_cpu_autocast, under_cuda_autocast])
def test_the_reference_has_the_bits_of_a_plain_fp32_run(forward):
    model, (x, _) = zoo.mlp(), next(zoo.data())
    report = fp16doctor.scan(model, [x], lambda model, x: forward(model, x).float().square().mean(), steps=1)
    assert report.modules[0].activation.max == model(x).abs().max()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_frozen_half_weights_are_widened_and_stay_as_they_are(dtype):
    model, (x, _) = zoo.mlp(), next(zoo.data())
    model[2].to(dtype).requires_grad_(False)
    report = scan(model)
    wanted = F.linear(model[:2](x), model[2].weight.float(), model[2].bias.float())
    assert (report.verdict, model[2].weight.dtype) == ("safe", dtype)
    assert fp16doctor.scan(model, zoo.data(1), zoo.classify).modules[3].activation.max == wanted.abs().max()


def test_the_callers_own_autocast_does_not_reach_the_reference():
    with torch.autocast("cpu", torch.bfloat16):
        report = scan(zoo.mlp())
        assert torch.is_autocast_enabled("cpu")
    assert report.gradient_error == scan(zoo.mlp()).gradient_error


def test_reduced_precision_for_fp32_products_is_off_in_the_reference_only(request):
    flags = torch.backends.mkldnn.matmul
    request.addfinalizer(functools.partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "bf16"
    seen = set()

    def loss(model, batch):
        seen.add((torch.is_autocast_enabled("cpu"), torch.backends.mkldnn.matmul.fp32_precision))
        return zoo.classify(model, batch)

    scan(zoo.mlp(), loss)
    assert seen == {(False, "ieee"), (True, "bf16")}


def needs_half_bits(model, batch):
    signs = (batch[0].half().view(torch.int16) < 0).view_as(batch[0])
    return zoo.classify(model, (batch[0] * signs, batch[1]))


def needs_autocast(model, batch):
    assert model[0](batch[0]).dtype == torch.float16
    return zoo.classify(model, batch)


@pytest.mark.parametrize("loss", [needs_half_bits, needs_autocast])
def test_a_step_that_cannot_run_in_fp32_is_not_called_safe(loss):
    report = scan(zoo.mlp(), loss)
    assert (report.verdict, codes(report), report.gradient_error) == ("at-risk", ["RF001"], None)
    assert "works" not in report.headline


def test_without_a_true_reference_fp32_is_not_blamed_for_an_overflow():
    report = scan(nn.Sequential(nn.Linear(32, 32), zoo.loud_net()), needs_autocast)
    assert (report.verdict, report.findings[0].code) == ("broken", "OV005")


def test_a_step_that_does_not_repeat_is_neither_safe_nor_broken():
    calls = itertools.count(1)

    def loss(model, batch):
        return zoo.classify(model, batch) * next(calls) ** 2

    report = scan(zoo.mlp(), loss)
    assert (report.verdict, codes(report), report.gradient_error) == ("at-risk", ["RF002"], None)
    assert "does not repeat" in str(report)
    assert "Two FP32 runs" in str(fp16doctor.tune(zoo.mlp(), zoo.data(), loss, steps=2))


class Stateful(nn.Module):
    """Changes everything that a module can hold."""

    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(32, 8), nn.Embedding(8, 8, max_norm=0.5)
        self.history, self.counts, self.plain = [], {"nested": [1.0]}, torch.ones(())
        self.draws = np.random.default_rng(0)
        self.more_draws, self.helper = random.Random(0), SimpleNamespace(gain=1)

    def forward(self, x):
        self.history.append(len(self.history))
        self.counts["nested"][0] += 1
        self.plain += 1
        self.helper.gain *= 2
        self.layer.bias.data = self.layer.bias.data + 1
        self.layer.weight.data.mul_(1.5)
        gain = (
            len(self.history) + self.counts["nested"][0] + self.plain + self.draws.normal() + self.more_draws.random()
        )
        return self.layer(x) * gain * self.helper.gain / 16 + self.table(torch.arange(8)).sum(0)


def test_whatever_a_forward_pass_changes_in_its_module_is_put_back_between_runs():
    torch.manual_seed(0)
    model = Stateful()
    report = scan(model)
    assert (report.verdict, report.gradient_error < 0.01) == ("safe", True)
    assert (model.history, model.counts, model.plain) == ([], {"nested": [1.0]}, 1)


def test_the_users_exception_is_theirs_and_ours_is_ours(monkeypatch):
    with pytest.raises(UserCodeError, match="ZeroDivisionError"):
        scan(zoo.mlp(), lambda model, batch: 1 / 0)
    monkeypatch.setattr(RangeCollector, "on_output", lambda *_: 1 / 0)
    with pytest.raises(InternalError, match="runs by itself"):
        scan(zoo.mlp())


def test_a_recorders_exception_in_fp16_is_no_finding(monkeypatch):
    monkeypatch.setattr("fp16doctor.recording.peaks.min_and_max", lambda _: 1 / 0)
    with pytest.raises(InternalError):
        scan(zoo.mlp())


def test_an_error_that_the_noise_floor_excuses_is_shown_beside_it():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), *(nn.Linear(32, 32) for _ in range(3)), nn.Linear(32, 8))
    report = scan(model, lambda model, batch: (model(batch[0]) * 9000).float().sin().mean() / 9000)
    assert report.gradient_error > 0.1
    assert report.noise_floor > report.gradient_error / 3
    assert "by one FP16 step" in " ".join(str(report).split())


def test_a_statistic_that_is_kept_in_a_frozen_parameter_can_be_poisoned_too():
    model = zoo.mlp()
    model[0].power = nn.Parameter(torch.ones(()), requires_grad=False)

    def loss(model, batch):
        hidden = model[0](batch[0]).detach() * 400
        model[0].power.add_((hidden * hidden).float().mean())
        return zoo.classify(model, batch)

    assert codes(scan(model, loss)) == ["OV005", "DT001"]
