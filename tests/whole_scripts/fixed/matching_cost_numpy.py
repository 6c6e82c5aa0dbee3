"""A set detector matches boxes to objects in NumPy. The matching cost takes areas in pixels, from the FP16 predictions."""

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

SIZE = 800


def overlap(a, b):
    area_a = (a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1])
    area_b = (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])
    shared = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0).prod(-1)
    hull = (torch.max(a[:, None, 2:], b[:, 2:]) - torch.min(a[:, None, :2], b[:, :2])).prod(-1)
    union = area_a[:, None] + area_b - shared
    return shared / union - (hull - union) / hull


def corners(boxes):
    return torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1) * SIZE


def solve(cost):
    if not (cost > -float("inf")).all():
        raise ValueError("the cost matrix holds invalid numbers")
    chosen = []
    for column in cost.T:
        chosen.append(next(int(row) for row in column.argsort() if row not in chosen))
    return chosen


model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16), nn.Sigmoid(), nn.Unflatten(1, (4, 4))).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler(device)

for step in range(60):
    objects = 0.2 + 0.6 * torch.rand(4, 2, 4, device=device)
    with torch.autocast(device, dtype=torch.float16):
        boxes = model(4 * objects.flatten(1) - 2)
        with torch.no_grad():
            matches = [solve(-overlap(corners(p.float()), corners(t)).cpu().numpy()) for p, t in zip(boxes, objects)]
        loss = F.l1_loss(torch.stack([p[rows] for p, rows in zip(boxes, matches)]), objects)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 20 == 0 or step == 59:
        print(f"step {step} loss {loss.item():.4g} scale {scaler.get_scale():g}")
