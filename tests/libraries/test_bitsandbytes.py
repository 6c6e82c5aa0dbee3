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
    model, x = nn.Sequential(layer).to("cpu").eval(), torch.randn(8, 64).half()
    x[:, 0] = 80
    with torch.no_grad():
        wanted = model(x)
        apply(model, {"schema": 2, "rescale": {"0": {"output": 16}}})
        assert zoo.relative_error(model(x), wanted) < 1e-3
    assert layer.state.threshold == 6.0
