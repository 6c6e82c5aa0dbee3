"""A small language model whose attention overflows FP16 in one block.

fp16doctor scan examples/quickstart.py
fp16doctor tune
python examples/quickstart.py
"""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

import fp16doctor

WIDTH, VOCABULARY = 64, 50


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.transpose(-1, -2)
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return self.out((scores / WIDTH**0.5).masked_fill(future, -torch.inf).softmax(-1) @ v)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def build_model():
    model = LanguageModel()
    # Large pretrained models have such a channel: constant, huge, and shared by queries and keys.
    qkv = model.blocks[1].attn.qkv
    with torch.no_grad():
        qkv.weight[[0, WIDTH]] = 0
        qkv.bias[[0, WIDTH]] = 300
    return model


def batches():
    while True:
        yield (torch.randint(VOCABULARY, (16, 1)) + 7 * torch.arange(25)) % VOCABULARY


def loss(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def train(precision_map):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = build_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    precision = fp16doctor.apply(model, precision_map, emulate_cuda=device == "cpu")
    losses = []
    for batch in itertools.islice(batches(), 30):
        optimizer.zero_grad()
        with precision.autocast():
            value = loss(model, batch.to(device))
        precision.scaler.scale(value).backward()
        precision.scaler.step(optimizer)
        precision.scaler.update()
        losses.append(value.item())
    precision.remove()
    return f"loss {losses[0]:.3f} -> {losses[-1]:.3f}"


if __name__ == "__main__":
    print("plain FP16:  ", train(None))
    print("with the map:", train("precision_map.json"))
