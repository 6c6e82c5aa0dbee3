"""A flip between equally good choices is no fault. A choice that FP16 makes worse is one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp16doctor
from tests import zoo


def by_argmin(cost):
    return cost.gather(1, cost.argmin(1, keepdim=True))


def by_amin(cost):
    return cost.amin(1)


def by_topk(cost):
    return cost.topk(3, largest=False).values


def by_rank(cost):
    return cost * (cost.argsort(1).argsort(1) < 3)


def by_solver(cost):
    return cost[torch.arange(len(cost)), np.asarray(cost.detach().float()).argmin(1)]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("match", [by_argmin, by_amin, by_topk, by_rank, by_solver])
def test_matching_among_near_equals_is_safe(match, seed):
    torch.manual_seed(seed)
    model, xs = zoo.case("tied_matching").build_model(), torch.randn(4, 64, 8)

    def loss(model, x):
        return match((model(x) - x[:, None, :4].sigmoid()).abs().mean(-1)).float().mean()

    report = fp16doctor.scan(model, list(xs), loss)
    assert report.verdict == "safe", report
    assert "PR008" in [finding.code for finding in report.findings]


class Routed(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 8, bias=False), nn.Linear(32, 8 * 8)
        nn.init.normal_(self.router.weight, std=spread)

    def forward(self, x):
        shares = self.router(x).softmax(-1, dtype=torch.float32).to(self.experts(x).dtype)
        share, expert = shares.topk(1)
        return share * self.experts(x).view(-1, 8, 8)[torch.arange(len(x)), expert[:, 0]]


def test_a_router_whose_probabilities_tie_is_broken_and_can_be_cured():
    torch.manual_seed(0)
    assert fp16doctor.scan(Routed(0.2), zoo.data(), zoo.classify).verdict == "safe"
    tied = Routed(2e-5)
    first = fp16doctor.scan(tied, zoo.data(), zoo.classify).findings[0]
    assert (first.code, first.source.startswith("shares =")) == ("PR011", True)
    assert fp16doctor.tune(tied, zoo.data(), zoo.classify).map is not None


def test_a_fault_beside_harmless_flips_is_still_found():
    class Shifted(nn.Module):
        def forward(self, x):
            return x.half() + 3000 - 3000

    torch.manual_seed(0)
    model = nn.Sequential(Shifted(), zoo.case("tied_matching").build_model())
    report = fp16doctor.scan(model, list(torch.randn(4, 64, 8)), lambda model, x: by_argmin(model(x).sum(-1)).mean())
    assert (report.verdict, report.findings[0].module) == ("broken", "0")


def test_ruined_outputs_are_a_fault_though_the_gradients_are_right():
    class Offsets(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return h, h + 9000 - 9000

    torch.manual_seed(0)
    report = fp16doctor.scan(Offsets(32, 8), zoo.data(), lambda model, b: F.cross_entropy(model(b[0])[0], b[1]))
    assert (report.verdict, report.gradient_error < 0.01) == ("broken", True)
    assert "outputs are" in report.findings[0].message


def test_hooks_that_a_model_installs_on_its_first_call_are_installed_once():
    class Collecting(nn.Sequential):
        def forward(self, x):
            if not getattr(self, "is_hooked", False):
                self[0].register_forward_hook(lambda module, args, output: self.seen.append(output))
                self.is_hooked = True
            self.seen = []
            return super().forward(x) + sum(one.mean() for one in self.seen)

    model = Collecting(*zoo.mlp())
    assert fp16doctor.scan(model, zoo.data(), zoo.classify, steps=2).verdict == "safe"
    model(torch.ones(1, 32))
    assert len(model.seen) == 1
