"""bitsandbytes' 8-bit layers and its optimizers, under `apply`."""

import bitsandbytes as bnb
import pytest
import torch
from torch import nn

from tests import zoo


def test_an_output_factor_leaves_an_8_bit_layer_its_outliers(apply):
    torch.manual_seed(0)
    layer = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=6.0)
    # Only in eval mode does a CPU take the kernel that CUDA always takes.
    model, x = nn.Sequential(layer).to("cpu").eval().requires_grad_(False), torch.randn(8, 64).half()
    x[:, 0] = 80
    with torch.no_grad():
        wanted = model(x)
        apply(model, {"schema": 2, "rescale": {"0": {"output": 16}}})
        assert zoo.relative_error(model(x), wanted) < 1e-3
    assert layer.state.threshold == 6.0


@pytest.mark.parametrize("mode", ["master", "memory-efficient"])
def test_an_optimizer_that_rebinds_a_weights_memory_still_moves_every_layer(apply, mode):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3)).to(memory_format=torch.channels_last)
    before = [layer.weight.detach().clone() for layer in model]
    precision = apply(model, {"mode": mode, "modules": {"0": "fp32"}, "scaler": {"init_scale": 8}})
    optimizer = precision.prepare(bnb.optim.AdamW8bit(model.parameters(), 0.01, weight_decay=0))
    zoo.train(model, precision, optimizer, [torch.randn(2, 4, 8, 8)], lambda model, x: model(x).square().mean())
    # Adam's first step moves each value by the learning rate.
    moves = [float((layer.weight.detach() - old).abs().median()) for layer, old in zip(model, before, strict=True)]
    assert moves == pytest.approx([0.01, 0.01], rel=0.05)


@pytest.mark.parametrize("mode", ["master", "memory-efficient"])
def test_an_override_for_one_weight_reaches_that_weight_alone(apply, monkeypatch, mode):
    monkeypatch.setattr(bnb.optim.GlobalOptimManager, "_instance", None)
    # In memory-efficient mode each weight is then stepped by itself, at position 0.
    monkeypatch.setattr("fp16doctor.runtime.half_optimizer._PIECE", 1)
    precision = apply(model := zoo.mlp(), {"mode": mode, "scaler": {"init_scale": 8}})
    optimizer = precision.prepare(bnb.optim.AdamW8bit(model.parameters(), min_8bit_size=256))
    bnb.optim.GlobalOptimManager.get_instance().register_module_override(model[0], "weight", {"optim_bits": 32})
    zoo.train(model, precision, optimizer, zoo.data(2))
    dtypes = [optimizer.state[layer.weight]["state1"].dtype for layer in model[::2]]
    assert dtypes == [torch.float32, torch.uint8, torch.uint8]
