"""An autoencoder whose adversarial term is weighted by a ratio of gradient norms at the last layer."""

import torch
import torch.nn as nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

autoencoder = nn.Sequential(nn.Conv2d(3, 8, 1), nn.SiLU(), nn.Conv2d(8, 3, 1)).to(device)
autoencoder[0].bias.data += 30  # the large activations of a trained decoder
autoencoder[2].weight.data /= 10
critic = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 1)).to(device).requires_grad_(False)
optimizer = torch.optim.Adam(autoencoder.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler(device)


def adversarial_weight(reconstruction, adversarial):
    last = autoencoder[2].weight
    (from_pixels,) = torch.autograd.grad(reconstruction, last, retain_graph=True)
    (from_critic,) = torch.autograd.grad(adversarial, last, retain_graph=True)
    return (from_pixels.norm() / (from_critic.norm() + 1e-4)).detach()


for step in range(60):
    images = torch.rand(2, 3, 64, 64, device=device)
    with torch.autocast(device, dtype=torch.float16):
        output = autoencoder(images)
        reconstruction = (output - images).abs().mean()
        adversarial = -critic(output).mean()
        loss = reconstruction + 0.1 * adversarial_weight(reconstruction, adversarial) * adversarial
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 20 == 0 or step == 59:
        print(
            f"step {step} reconstruction {reconstruction.item():.4g} loss {loss.item():.4g} scale {scaler.get_scale():g}"
        )
