"""Each fix is followed to the letter, and must cure. A cause is named only when it is the cause."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp16doctor
from fp16doctor.diagnosis.advice import fix_for
from fp16doctor.diagnosis.rule_files import built_in_rules
from fp16doctor.records.profile import Signal, Site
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


def infer(model, precision_map=None):
    inputs = [x for x, _ in zoo.data(2)]
    return fp16doctor.scan(
        model, inputs, lambda model, x: model(x), steps=2, mode="inference", precision_map=precision_map
    )


def test_a_product_with_no_autocast_around_it_needs_only_float():
    def gram(h):
        with torch.autocast("cpu", enabled=False):
            return ((h * 200) @ (h * 200).T).float().diagonal()[:, None].rsqrt() * 200 * h

    for report in (scan(gram), infer(After(gram))):
        assert ("Call .float() on both operands" in report.findings[0].fix, report.findings[0].op) == (True, "mm")
    assert scan(without_autocast).verdict == infer(After(norm_by_product)).verdict == "safe"


def test_a_script_line_outside_autocast_is_not_told_to_switch_it_off():
    rule = next(rule for rule in built_in_rules() if rule.code == "OV006")
    inside = Signal("hidden-overflow", Site("mm", None, "train.py", 3))
    outside = Signal(inside.kind, inside.site, {"under_autocast": False})
    assert ["autocast" in fix_for(rule, signal, "as written") for signal in (inside, outside)] == [True, False]


@pytest.mark.parametrize("op", ["mul", "add", "sum", "exp", "mm", "_to_copy", "scaled_dot_product_attention"])
def test_no_advice_on_a_forward_pass_speaks_of_training_in_inference_or_of_a_product_that_is_not_there(op):
    for rule in built_in_rules():
        for when in rule.when if re.match("CN|DT|OV00[1-8]|PR|UF001|LS00[13]|OP00[1-3]", rule.code) else ():
            if not when.ops or op in when.ops:
                words = (
                    rule.title
                    + rule.message
                    + fix_for(rule, Signal(when.signal, Site(op, "m", "m.py", 1)), "inference")
                )
                assert not re.search("utocast|catch=|gradient|backward|loss scale", words), rule.code
                assert op == "mm" or not re.search("(this|matrix|the) product", words), rule.code


class Memory(nn.Linear):
    """Writes large values into a buffer with `store`, and reads them back."""

    def __init__(self, store, dtype):
        torch.manual_seed(0)
        super().__init__(32, 32)
        self.register_buffer("bank", torch.zeros(32, 32, dtype=dtype))
        self.store = store

    def forward(self, x):
        h = super().forward(x)
        self.store(self.bank, h.detach().float() * 1e5)
        return h + (self.bank / 1e5).to(h.dtype)


STORES = {
    "copy": lambda bank, values: bank.copy_(values),
    "slice": lambda bank, values: bank.__setitem__(slice(8), values[:8]),
    "index": lambda bank, values: bank.__setitem__(torch.arange(8), values[:8].to(bank.dtype)),
    "average": lambda bank, values: bank.mul_(0.1).add_(values, alpha=0.9),
}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_an_overflowing_store_names_the_buffer_that_must_be_fp32(store):
    def train(dtype):
        return fp16doctor.scan(nn.Sequential(Memory(store, dtype)), zoo.data(), zoo.classify, steps=2)

    assert "the buffer 0.bank, which is FP16. Create that in FP32" in train(torch.float16).findings[0].fix
    assert train(torch.float32).verdict == "safe"

    halved = nn.Sequential(Memory(store, torch.float32))
    assert re.search("the buffer 0.bank.*keep its module in FP32", infer(halved).findings[0].fix)
    assert infer(halved, {"schema": 2, "mode": "inference", "modules": {"0": "fp32"}}).verdict == "safe"


def test_arithmetic_in_place_on_a_passing_value_is_no_store():
    assert "written into" not in scan(lambda h: (h * 1000).mul_(1000).float() / 1e6).findings[0].fix


def test_digits_that_a_halved_buffer_has_lost_are_not_brought_back_by_float():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("frequencies", torch.linspace(0.3, 1.0, 32))

        def forward(self, x):
            angles = torch.arange(9000.0, 9032.0)[:, None] * self.frequencies.float()
            return x * angles.sin().to(x.dtype)

    first = infer(nn.Sequential(Rotary())).findings[0]
    assert (first.severity, first.source.startswith("angles ="), ".float()" in first.fix) == ("error", True, False)
    assert first.fix.startswith("Keep this module in FP32")
    kept = {"schema": 2, "mode": "inference", "modules": {first.module: "fp32"}}
    assert infer(nn.Sequential(Rotary()), kept).verdict == "safe"


@pytest.mark.parametrize("factor", [1e5, 1e-9], ids=["overflows", "flushes"])
def test_a_gradient_that_the_step_takes_itself_is_called_a_gradient(factor):
    def penalised(constant):
        def loss(model, batch):
            x = batch[0].requires_grad_()
            h = model(x).float()
            (slope,) = torch.autograd.grad((h * batch[0].detach()).sum() * factor * constant, x, retain_graph=True)
            return F.mse_loss(h, slope / factor / constant)

        return fp16doctor.scan(After(lambda h: h), zoo.data(), loss, steps=2)

    first = penalised(1.0).findings[0]
    assert "a gradient that the step takes itself" in first.fix
    assert not re.search("activation|layer output|forward", first.title + first.message + first.fix)
    assert penalised(1 / factor).verdict == "safe"


def test_a_mask_at_the_dtypes_limit_is_not_blamed_for_a_later_line():
    def attends(h):
        return h + h.masked_fill(torch.arange(32)[:, None] > 28, torch.finfo(h.dtype).min).softmax(-1)

    model = nn.Sequential(After(attends), After(lambda h: h + 9000 - 9000))
    assert fp16doctor.scan(model, zoo.data(), zoo.classify, steps=2).findings[0].module == "1"


def test_a_line_that_rounds_a_vector_to_zero_is_named_before_the_norm_whose_gradient_then_overflows():
    def erased(h):
        shifted = h + 12_288 - 12_288
        return F.normalize(shifted)

    first, *later = scan(erased).findings
    assert (first.source.startswith("shifted ="), [finding.code for finding in later]) == (True, ["LS005"])


def test_a_mean_whose_total_overflows_inside_the_kernel_is_not_said_to_be_too_large_itself():
    def loss(model, images):
        logits = model(images)
        with torch.autocast("cpu", enabled=False):
            return F.cross_entropy(logits, torch.zeros(4, 128, 128, dtype=torch.long))

    torch.manual_seed(0)
    report = fp16doctor.scan(nn.Conv2d(3, 8, 1), [torch.randn(4, 3, 128, 128)], loss, steps=1)
    assert re.search(r"should give 2\.\d+, but a value inside it, such as a total, passes", report.findings[0].message)
