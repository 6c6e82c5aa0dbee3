"""A recommender stores its item table in FP16 and updates the rows it looked up by hand, rounding to the nearest value."""

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

ITEMS, WIDTH, TABLE_LR = 64, 8, 1e-3


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ITEMS, WIDTH).half().requires_grad_(False)
        self.user = nn.Linear(WIDTH, WIDTH)
        self.user.weight.data, self.user.bias.data = torch.eye(WIDTH), torch.zeros(WIDTH)

    def forward(self, users, rows):
        return self.user(users) @ rows.T


model = Ranker().to(device)
today = model.table.weight.float() + 0.02 * torch.randn(ITEMS, WIDTH, device=device)  # tastes have drifted
squares = torch.full((ITEMS, 1), 1e-4, device=device)  # Adagrad's sums, from earlier days
optimizer = torch.optim.SGD(model.user.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler(device)

for step in range(300):
    users, items = torch.randn(32, WIDTH, device=device), torch.randperm(ITEMS, device=device)[:48]
    rows = model.table(items).float().requires_grad_()
    with torch.autocast(device, dtype=torch.float16):
        loss = F.mse_loss(model(users, rows), users.double().mm(today[items].double().T).float())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    with torch.no_grad():
        grad = rows.grad / scaler.get_scale()
        if grad.isfinite().all():
            squares[items] += grad.pow(2).mean(1, keepdim=True)
            moved = rows - TABLE_LR * grad / squares[items].sqrt()
            spacing = 2.0 ** (moved.abs().clamp(min=2**-14).log2().floor() - 10)
            model.table.weight[items] = (moved + spacing * (torch.rand_like(moved) - 0.5)).half()
    scaler.step(optimizer)
    scaler.update()
    if step % 100 == 0 or step == 299:
        print(f"step {step} loss_x1000 {1000 * loss.item():.4g} scale {scaler.get_scale():g}")
