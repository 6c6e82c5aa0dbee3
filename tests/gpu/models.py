"""Models that are spread over the cards. Where there is one card, both halves are on it."""

import torch
from torch import nn

from tests import zoo


def last_card():
    return torch.device("cuda", torch.cuda.device_count() - 1)


class Split(nn.Module):
    """`zoo.loud_net`, with its first layers on one device and the rest on the last card."""

    def __init__(self, gain=1.0, first="cuda:0"):
        super().__init__()
        torch.manual_seed(0)
        self.front = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)).to(first)
        self.back = zoo.loud_net(gain).to(last_card())

    def forward(self, x):
        return self.back(self.front(x.to(self.front[0].weight.device)).to(last_card()))


def classify(model, batch):
    scores = model(batch[0])
    return nn.functional.cross_entropy(scores, batch[1].to(scores.device))


def devices_of(model):
    return [weight.device for weight in model.parameters()]


def llama(gain=1.0):
    """With a `gain` of 1,000, the second layer's `down_proj` overflows FP16."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False))
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data *= gain
    mlp.down_proj.weight.data *= gain**1.6
    return model


def dispatched(model, first=0):
    """As `from_pretrained(device_map=...)` places it. With `first="cpu"`, the first layers are offloaded."""
    from accelerate import dispatch_model

    early = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first)
    late = dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], last_card().index)
    return dispatch_model(model, early | late)


def sentences(count):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(64, (4, 12), generator=generator).cuda() for _ in range(count)]


def next_token_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss
