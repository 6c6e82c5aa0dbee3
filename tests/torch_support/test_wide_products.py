import pytest
import torch

from fp16doctor.torch_support.wide_products import product_by_slices


@pytest.mark.parametrize("size", [1500, 2100])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("large", ["weight", "transposed weight", "input"])
def test_a_product_by_slices_equals_the_whole_one(large, has_bias, size):
    torch.manual_seed(0)
    big, small = torch.randn(size, size).half(), torch.randn(3, size).half()
    first, second = {"weight": (small, big), "transposed weight": (small, big.t()), "input": (big, small.t())}[large]
    bias = torch.randn(second.shape[1]).half()
    op, args = ("addmm", (bias, first, second)) if has_bias else ("mm", (first, second))
    wanted = first.double() @ second.double() + has_bias * bias.double()
    for dtype in (torch.float32, torch.float16):
        torch.testing.assert_close(product_by_slices(op, args, {}, dtype), wanted.to(dtype), rtol=1e-3, atol=1e-3)
