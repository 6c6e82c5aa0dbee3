"""What an error is measured against: a bias with its layer, and an output against its spread."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp16doctor


def ssim(a, b):
    """As libraries write it: a Gaussian window in the images' dtype, and each variance as E[x²] - E[x]²."""
    bell = torch.exp(-((torch.arange(-5, 6, dtype=a.dtype) / 1.5) ** 2) / 2)
    window = (bell / bell.sum())[:, None] @ (bell / bell.sum())[None]
    mean_a, mean_b, aa, bb, ab = F.conv2d(torch.cat([a, b, a * a, b * b, a * b]), window[None, None]).chunk(5)
    variances, covariance = aa - mean_a.pow(2) + bb - mean_b.pow(2), ab - mean_a * mean_b
    top = (2 * mean_a * mean_b + 1e-4) * (2 * covariance + 9e-4)
    return (top / ((mean_a.pow(2) + mean_b.pow(2) + 1e-4) * (variances + 9e-4))).mean()


def denoiser_and_batches():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 3, padding=1), nn.Sigmoid())
    cleans = [F.interpolate(torch.rand(4, 1, 4, 4), size=32, mode="bilinear") for _ in range(4)]
    return model, [(clean + 0.1 * torch.randn_like(clean), clean) for clean in cleans]


def ssim_loss(model, batch):
    return 1 - ssim(model(batch[0]).float(), batch[1])


def test_a_bias_whose_gradient_nearly_cancels_is_judged_with_its_layer(apply):
    model, batches = denoiser_and_batches()
    assert fp16doctor.scan(model, batches, ssim_loss, steps=4).verdict == "safe"

    # Taken alone, that bias's gradient is grossly wrong.
    (wanted,) = torch.autograd.grad(ssim_loss(model, batches[0]), model[2].bias)
    with apply(model).autocast():
        loss = ssim_loss(model, batches[0])
    (got,) = torch.autograd.grad(loss * 1024, model[2].bias)
    assert abs(got / 1024 - wanted) > 0.3 * abs(wanted)


def test_a_bias_that_trains_alone_answers_for_its_own_error():
    model, batches = denoiser_and_batches()
    model[2].weight.requires_grad_(False)
    first = fp16doctor.scan(model, batches, ssim_loss, steps=4).findings[0]
    assert (first.severity, first.values["parameter"]) == ("error", "2.bias")


class Head(nn.Linear):
    """A layer with outputs of about ±0.6, and some arithmetic after it."""

    def __init__(self, after, outputs=4, bias=0.0):
        torch.manual_seed(0)
        super().__init__(32, outputs)
        self.bias.data += bias
        self.after = after

    def forward(self, x):
        return self.after(super().forward(x))


def scan_outputs(model, rows=64):
    batches = list(torch.randn(4, rows, 32, generator=torch.Generator().manual_seed(1)))
    return fp16doctor.scan(model, batches, lambda model, x: model(x), steps=4, mode="inference")


@pytest.mark.parametrize(
    "forecaster",
    [
        Head(lambda h: h * 2 + 291),
        Head(lambda h: h * 2, bias=291.0),
        Head(lambda h: h * 2 + h.new_tensor([291.0, -300.0, 400.0, 280.0])),
        Head(lambda h: (h * 2 + h.new_tensor([291.0, -300.0, 400.0, 280.0])).view(4, 4, 4, 4).movedim(-1, 1)),
    ],
    ids=["added", "in the bias", "one a column", "one a channel"],
)
def test_a_forecast_that_loses_its_decimals_is_measured_against_its_spread(forecaster):
    x = torch.randn(64, 32)
    report, wanted = scan_outputs(forecaster), forecaster(x).detach()
    got = copy.deepcopy(forecaster).half()(x.half()).detach().float()
    assert (report.verdict, report.findings[0].code) == ("at-risk", "PR004")
    assert report.output_error == pytest.approx(float((got - wanted).std(0).mean() / wanted.std(0).mean()), rel=0.3)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (Head(lambda h: h.float() * 2 + 291), 64),
        (Head(lambda h: h * 0 + 291.3), 64),
        (Head(lambda h: h * 0), 64),
        (Head(lambda h: (h * 1e-3).sigmoid()), 64),
        (Head(lambda h: h * 0.01 - 4.6), 64),
        (Head(lambda h: h - 100, outputs=1000), 8),
        (Head(lambda h: h, outputs=1000, bias=-100.0), 64),
        (Head(lambda h: h + 291, outputs=1), 1),
        (Head(lambda h: h.masked_fill(torch.arange(4) > 2, -torch.inf)), 64),
    ],
    ids=[
        "widened",
        "constant",
        "zero",
        "even odds",
        "rare class",
        "offset logits",
        "biased logits",
        "one value",
        "mask",
    ],
)
def test_an_output_that_barely_varies_or_has_a_harmless_offset_is_safe(model, rows):
    report = scan_outputs(model, rows)
    assert (report.verdict, report.findings) == ("safe", ())


def test_a_wrong_loss_is_a_fault_though_its_gradients_are_nearly_right():
    """On a black background, SSIM is a ratio of two products near 1e-7, where FP16 has one bit left."""
    _, batches = denoiser_and_batches()
    model = nn.Conv2d(1, 1, 1, bias=False)
    model.weight.data.fill_(0.5)
    dark = [tuple(F.pad(image[..., :4, :4], (20, 20, 20, 20)) for image in batch) for batch in batches]
    report = fp16doctor.scan(model, dark, lambda model, batch: 1 - ssim(model(batch[0]), batch[1]), steps=2)
    first = report.findings[0]
    assert (report.verdict, first.source.startswith("top ="), "the loss is" in first.message) == ("broken", True, True)


def test_a_loss_that_is_near_zero_by_chance_is_not_wrong():
    def critic_loss(model, x):
        scores = model(x).float()
        return scores.mean() - F.linear(x.double(), model.weight.double(), model.bias.double()).mean().detach()

    assert fp16doctor.scan(Head(lambda h: h), list(torch.randn(2, 64, 32)), critic_loss, steps=2).verdict == "safe"
