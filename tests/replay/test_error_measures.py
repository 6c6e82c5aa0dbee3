"""What an error is measured against: a bias with its layer, and an output against its spread."""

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
