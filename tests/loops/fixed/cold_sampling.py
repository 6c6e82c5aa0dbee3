"""Generation only: FP16 logits over a very low temperature overflow, and multinomial raises."""

import torch
from torch import nn

AMP = True
LOW = torch.float16 if AMP else torch.float32
torch.manual_seed(0)
truth = torch.randn(16, 4) / 4
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def batch(size=64):
    x = torch.randn(size, 16)
    return x, x @ truth


def amp():
    return torch.autocast("cpu", torch.float16, AMP)


model.to(LOW).eval()
tokens = []
with torch.no_grad():
    for step in range(40):
        logits = model(batch(1)[0].to(LOW)) + 12
        logits = logits.float() / 1e-4
        tokens.append(torch.multinomial(logits.softmax(-1), 1).item())
print("tokens", tokens[:8])
