"""A Muon optimizer ported to FP16 for a card without bfloat16. The loss is summed over the batch."""

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def orthogonalise(g):
    x = (g / (g.norm() + 1e-7)).half()
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                momentum.mul_(0.95).add_(p.grad)
                p.add_(orthogonalise(momentum).to(p.dtype), alpha=-group["lr"])


model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.ReLU(), nn.Linear(32, 32, bias=False)).to(device)
optimizer = Muon(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler(device, init_scale=1.0)
mix = torch.randn(32, 32, device=device) / 4

for step in range(60):
    x = 6 * torch.randn(256, 32, device=device)
    with torch.autocast(device, dtype=torch.float16):
        loss = F.mse_loss(model(x), x.relu() @ mix, reduction="sum")
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 20 == 0 or step == 59:
        print(f"step {step} loss {loss.item():.4g} scale {scaler.get_scale():g}")
