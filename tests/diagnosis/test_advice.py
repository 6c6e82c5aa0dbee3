"""Each fix is followed to the letter, and must cure. A cause is named only when it is the cause."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp16doctor
from tests import zoo


class After(nn.Linear):
    def __init__(self, function):
        torch.manual_seed(0)
        super().__init__(32, 32)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def scan(function):
    return fp16doctor.scan(After(function), zoo.data(), lambda model, b: F.mse_loss(model(b[0]).float(), b[0]), steps=2)


def norm_by_product(h):
    return h.float() * ((h.float() * 200) @ (h.float() * 200).T).diagonal()[:, None].rsqrt() * 200


def without_autocast(h):
    with torch.autocast("cpu", enabled=False):
        return norm_by_product(h)


@pytest.mark.parametrize(
    ("failing", "advice", "followed"),
    [
        (lambda h: (h.float() * 1e5).to(h.dtype).float() / 1e5, "Remove the cast", lambda h: h.float() * 1e5 / 1e5),
        (lambda h: (h.float() + 9000).half().float() - 9000, "Remove the cast", lambda h: h.float() + 9000 - 9000),
        (
            lambda h: (h * 90).exp() / (h * 90).exp().sum(),
            "Subtract the maximum",
            lambda h: ((h - h.max()).float() * 9).exp(),
        ),
        (norm_by_product, "enabled=False", without_autocast),
    ],
)
def test_the_fix_fits_the_op_and_cures(failing, advice, followed):
    assert advice in scan(failing).findings[0].fix
    assert scan(followed).exit_status() == 0


def test_autocasts_own_cast_is_not_the_users_to_remove():
    first = scan(lambda h: (h.float() * 1e5) @ torch.eye(32)).findings[0]
    assert (first.code, "Remove" in first.fix) == ("OV003", False)


def test_an_unrelated_sine_does_not_make_it_a_fault_of_positions():
    def cancels(h):
        wave = torch.arange(9000.0, 9032.0).sin()
        shifted = h + 9000
        return shifted - 9000 + wave

    assert scan(cancels).findings[0].values["cause"] == "cancellation"


def test_cancellation_is_not_named_where_nothing_cancels():
    def wraps(h):
        shifted = h + 9000
        return shifted.float().frac()

    assert scan(wraps).findings[0].values["cause"] == "unknown"


def test_a_zero_dim_divisor_is_cured_by_widening_the_other_operand():
    count = torch.ones(100_000).sum()
    assert "that other tensor" in scan(lambda h: h * 3000 / count * 30).findings[0].fix
    assert scan(lambda h: (h * 3000).float() / count * 30).exit_status() == 0


def test_a_sum_that_stalls_in_the_backward_pass_is_placed_at_its_gather():
    hub = torch.zeros(20_000, dtype=torch.long)
    first = scan(lambda h: h.index_select(0, hub).float().mean(0).expand(32, 32)).findings[0]
    assert (first.code, first.op, first.phase) == ("PR010", "index_select", "backward")
    assert scan(lambda h: h.float().index_select(0, hub).mean(0).expand(32, 32)).exit_status() == 0
