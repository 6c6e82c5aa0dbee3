"""A sampler turns noise predictions into clean images to mix them, and back. A zero-SNR schedule starts at a sigma of 4,096."""

import torch
import torch.nn as nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

SIGMAS, GUIDANCE = [4096 * 0.5**i for i in range(16)] + [0.0], 7.5


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text, self.out = (
            nn.Conv2d(4, 16, 3, padding=1),
            nn.Linear(8, 16),
            nn.Conv2d(16, 4, 3, padding=1),
        )
        self.out.weight.data *= 8

    def forward(self, x, sigma, prompt):
        features = torch.tanh(self.image(x) + self.text(prompt)[..., None, None])
        return x * (sigma / (sigma**2 + 1) ** 0.5) + self.out(features) * (sigma / (sigma + 1000))


def build_model():
    return Denoiser()


def batches():
    return [(torch.randn(1, 4, 16, 16), 2 * torch.randn(1, 8)) for _ in range(8)]


def infer(model, batch):
    noise, prompt = batch
    latents = noise.float() * SIGMAS[0]
    for sigma, following in zip(SIGMAS, SIGMAS[1:]):
        x = (latents / (sigma**2 + 1) ** 0.5).to(prompt.dtype)
        plain, guided = model(x, sigma, torch.zeros_like(prompt)), model(x, sigma, prompt)
        noisy = latents.to(prompt.dtype)
        plain, guided = noisy - sigma * plain, noisy - sigma * guided  # <- fault
        mixed = plain + GUIDANCE * (guided - plain)  # <- fault
        mixed = (noisy - mixed) / sigma  # <- fault
        latents = latents + (following - sigma) * mixed.float()
    return latents


if __name__ == "__main__":
    model = build_model().to(device).half().eval()
    with torch.no_grad():
        images = torch.cat([infer(model, [part.to(device).half() for part in batch]) for batch in batches()])
    print(f"black {images.isnan().flatten(1).any(1).float().mean():.3f} spread {images.std():.4g}")
