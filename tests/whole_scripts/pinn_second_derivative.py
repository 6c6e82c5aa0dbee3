"""A PINN for a thin layer, in metres. The second derivative is far larger than the solution."""

import torch
import torch.nn as nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

WIDTH = 1e-2


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.hidden, self.last = nn.Linear(1, 32), nn.Linear(32, 32), nn.Linear(32, 1)
        self.first.weight.data /= WIDTH

    def forward(self, x):
        return self.last(torch.tanh(self.hidden(torch.tanh(self.first(x)))))


model = Field().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler(device)
ends = torch.tensor([[-WIDTH], [WIDTH]], device=device)

for step in range(60):
    x = (WIDTH * (2 * torch.rand(128, 1, device=device) - 1)).requires_grad_()
    with torch.autocast(device, dtype=torch.float16):
        u = model(x)
        (u_x,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)  # <- fault
        residual = WIDTH**2 * u_xx + torch.pi**2 * torch.sin(torch.pi * x / WIDTH)
        loss = residual.pow(2).mean() + model(ends).pow(2).mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 20 == 0 or step == 59:
        print(f"step {step} loss {loss.item():.4g} scale {scaler.get_scale():g}")
