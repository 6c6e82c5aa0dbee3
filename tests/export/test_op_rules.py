"""Every scaling that the tracer allows is checked against really running the scaled code."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp16doctor.export import solver
from fp16doctor.export.trace import evaluated
from fp16doctor.export.tracer import Tracer
from fp16doctor.export.weights import Weights

MASK = torch.ones(4, 4, dtype=torch.bool).triu(1)
ROWS = torch.tensor([0, 2, 2, 1])


def written_in_part(a, b):
    a[:2].copy_(b[:2])
    return a


def scaled_in_part(a, b):
    a[:2].mul_(b[:2])
    return a


def scaled_through_a_view(a, b):
    a.view(-1).mul_(b.view(-1))
    return a


def cached(a, b):
    cache = torch.empty(8, 4)
    cache[:4], cache[4:] = a, b
    return cache


def lstm(a, b):
    states, weights = [torch.zeros(1, 1, 1)] * 2, [b, torch.ones(4, 1), torch.ones(4), torch.ones(4)]
    return torch.lstm(a[:, None], states, weights, True, 1, 0.0, False, False, False)[0]


# Each function, and which of (a, b) × 4 are allowed: by themselves, together, or with b ÷ 4.
CASES = {
    "sum": (lambda a, b: a + b, {"both"}),
    "product": (lambda a, b: a @ b, {"a", "b", "both", "opposite"}),
    "bias": (lambda a, b: F.linear(a, torch.eye(4), b[0]), {"both"}),
    "gate": (lambda a, b: F.silu(a) * b, {"b"}),
    "relu and pool": (lambda a, b: F.max_pool2d(F.conv2d(a[None], b[None, None, :2, :2]).relu(), 2) + 0, "all"),
    "relu6": (lambda a, b: F.relu6(a) * b, {"b"}),
    "clamp to the unit interval": (lambda a, b: F.hardtanh(a, 0, 1) * b, {"b"}),
    "constant": (lambda a, b: (a + 3) * b, {"b"}),
    "clamp at zero": (lambda a, b: a.clamp(min=0) / b, "all"),
    "clamp at a bound": (lambda a, b: a.clamp(-1, 1) * b, {"b"}),
    "mask": (lambda a, b: a.masked_fill(MASK, torch.finfo().min).amax(1) * b, "all"),
    "added mask": (lambda a, b: (a + torch.full((4, 4), -torch.inf).triu(1)).amax(1) * b, "all"),
    "finite fill": (lambda a, b: torch.where(MASK, a, -2.0) * b, {"b"}),
    "comparison": (lambda a, b: (a > b).float(), {"both"}),
    "in-place comparison": (lambda a, b: a.gt_(b), {"both"}),
    "softmax": (lambda a, b: (a @ b).softmax(-1), {"opposite"}),
    "attention": (lambda a, b: F.scaled_dot_product_attention(*(x[None, None] for x in (a, b, b))), {"opposite"}),
    "norm by hand": (lambda a, b: a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 1e-8) * b, "all"),
    "eps that matters": (lambda a, b: F.layer_norm(a * 1e-3, (4,), b[0]), {"b"}),
    "layer norm": (lambda a, b: F.layer_norm(a, (4,), b[0], eps=1e-9), "all"),
    "norm's bias": (lambda a, b: F.group_norm(a[None], 2, None, b[0], eps=1e-9), {"a"}),
    "batch norm": (lambda a, b: F.batch_norm(a, a[0], b[0] ** 2 + b[1] ** 2, eps=1e-9), "all"),
    "experts' sum": (lambda a, b: torch.zeros(4, 4).index_add_(0, ROWS, a).index_add_(0, ROWS, b), {"both"}),
    "empty cache": (lambda a, b: torch.cat([torch.tensor([]), a]) * b, "all"),
    "cache": (cached, {"both"}),
    "written in part": (written_in_part, {"both"}),
    "scaled in part": (scaled_in_part, {"a"}),
    "scaled through a view": (scaled_through_a_view, "all"),
    "item": (lambda a, b: b * a.max().item(), {"b"}),
    "numpy": (lambda a, b: b * torch.from_numpy(a.numpy() + 1), {"b"}),
    "bits": (lambda a, b: a.view(torch.int32).float() * b, {"b"}),
    "whole numbers": (lambda a, b: (a * 9).long() * b, {"b"}),
    "lstm": (lstm, {"opposite"}),
    "packed": (lambda a, b: nn.utils.rnn.pack_padded_sequence(a, [4, 3, 2, 1]).data * b[0, 0], "all"),
    "bilinear": (lambda a, b: F.bilinear(a, b, torch.arange(32.0).view(2, 4, 4)), "all"),
    "sparse product": (lambda a, b: torch.sparse.mm(MASK.float().to_sparse(), a) + b, {"both"}),
    "quotient and sum": (lambda a, b: torch.addcdiv(a, a, b), {"a"}),
    "rrelu": (lambda a, b: F.rrelu(a) * b.nanmedian(), "all"),
    "distances": (lambda a, b: torch.cdist(a, b, p=3), {"both"}),
    "many distances": (lambda a, b: torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist"), {"both"}),
    "count of differences": (lambda a, b: torch.cdist(a, b, p=0), set()),
    "generalised mean": (lambda a, b: a.abs().pow(3).mean(1).pow(1 / 3) * b, "all"),
    "cube root": (lambda a, b: a.abs().pow(1 / 3) * b, {"b"}),
    "unknown op": (lambda a, b: torch.logaddexp(a, b), set()),
}
SCALINGS = {"a": (2, 0), "b": (0, 2), "both": (2, 2), "opposite": (2, -2)}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_scaling_is_allowed_just_if_it_only_scales_the_result(name):
    function, expected = CASES[name]
    torch.manual_seed(0)
    model = nn.ParameterList([torch.randn(4, 4), torch.randn(4, 4)])

    def run(exponents):
        return function(*(weight * 2.0**exponent for weight, exponent in zip(model, exponents, strict=True)))

    tracer = Tracer(model, Weights(model), ())
    with tracer.following():
        original = run((0, 0))
        equations = set(tracer.trace.equations)
        eps = solver.limits(solver.eps_limits(tracer.trace, {}))
        tracer.trace.equations.clear()
        tracer.pin(original, "it is the result")
    allowed = {
        key: one
        for key, one in SCALINGS.items()
        if solver.are_met(eps, one) and not any(evaluated(equation, one) for equation in equations)
    }
    assert set(allowed) == (set(SCALINGS) if expected == "all" else expected)
    for scaling, exponent in itertools.product(allowed.values(), tracer.trace.equations or [frozenset()]):
        torch.testing.assert_close(run(scaling), original * 2.0 ** evaluated(exponent, scaling), rtol=1e-4, atol=1e-5)
