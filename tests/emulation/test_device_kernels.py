"""Where CUDA's FP16 kernels differ from the CPU's. The expected values follow from reading those kernels."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp16doctor.emulation.switch import cuda_numerics


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], autouse=True)
def device(request):
    with cuda_numerics(request.param), torch.device(request.param):
        yield request.param


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_zero_dim_tensor_takes_the_other_operands_dtype(device, autocast, dtype):
    values, count = torch.full((2,), 1000.0).half(), torch.ones(100_000, dtype=dtype).sum()
    with torch.autocast(device, torch.float16) if autocast else contextlib.nullcontext():
        assert (values / count).tolist() == values.clone().div_(count).tolist() == [0, 0]
        assert (count * (values / 1e4)).isinf().all()
        for quotient in (values.float() / count, values / 100_000):
            assert quotient.tolist() == pytest.approx([0.01] * 2, rel=1e-3)


def test_python_numbers_keep_their_meaning_on_either_side():
    x = torch.tensor([3.0, 4.0], requires_grad=True)
    (torch.div(12, x) + 2 * x / 4).sum().backward()
    assert x.grad.tolist() == pytest.approx([0.5 - 12 / 9, 0.5 - 12 / 16])
    assert torch.div(torch.tensor([7, -7]), 2, rounding_mode="floor").tolist() == [3, -4]


def test_where_refuses_a_number_that_fp16_cannot_hold():
    mask, values = torch.tensor([True, False]), torch.ones(2).half()
    with pytest.raises(RuntimeError, match="without overflow"):
        torch.where(mask, values, -1e9)
    assert torch.where(mask, values, -torch.inf).tolist() == [1, -torch.inf]


def test_a_clamp_bound_beyond_fp16s_range_is_harmless():
    values = torch.tensor([-2.0, 3.0]).half()
    assert values.clamp(max=1e6).tolist() == values.clamp_min(-1e6).tolist() == [-2, 3]
    assert F.hardtanh(values, 0, 1e6).tolist() == values.clamp_(0, 1e6).tolist() == [0, 3]


def test_the_gradients_of_layer_norm_and_embedding_are_summed_in_fp32():
    embedding, norm = nn.Embedding(1, 4).half(), nn.LayerNorm(4).half()
    embedding(torch.zeros(8192, dtype=torch.int64)).float().sum().backward()
    norm(torch.randn(8192, 4).half()).float().sum().backward()
    assert embedding.weight.grad.tolist() == [norm.bias.grad.tolist()] == [[8192] * 4]


@pytest.mark.parametrize(
    "count",
    [
        lambda zeros, index, ones: zeros.index_add(0, index, ones),
        lambda zeros, index, ones: zeros.index_add_(0, index.int(), ones),
        lambda zeros, index, ones: zeros.scatter_add_(0, index[:, None].expand_as(ones), ones),
        lambda zeros, index, ones: zeros.scatter_reduce(0, index[:, None].expand_as(ones), ones, "sum"),
    ],
)
def test_a_count_made_with_atomics_stalls_at_2048(count):
    index = (torch.arange(5000) < 100).long()
    assert count(torch.zeros(2, 3).half(), index, torch.ones(5000, 3).half()).tolist() == [[2048] * 3, [100] * 3]
    assert count(torch.zeros(2, 3), index, torch.ones(5000, 3)).tolist() == [[4900] * 3, [100] * 3]


def test_atomic_sums_put_each_term_where_the_fp32_kernel_does():
    base, terms = torch.randint(9, (3, 4, 5)).float(), torch.randint(9, (3, 7, 5)).float()
    rows, places = torch.randint(4, (7,)), torch.randint(4, (2, 6, 5))
    for add in (lambda a, b: a.index_add(-2, rows, b, alpha=2), lambda a, b: a.scatter_add(1, places, b)):
        assert torch.equal(add(base.half(), terms.half()).float(), add(base, terms))


@pytest.mark.parametrize("layer", [nn.Linear, lambda *sizes: nn.Conv1d(*sizes, 1)])
@pytest.mark.parametrize("cache_enabled", [True, False])
def test_a_weights_cast_is_cached_until_the_outermost_block_ends(device, layer, cache_enabled):
    model, x = layer(4, 4), torch.ones(4, 4)
    with torch.autocast(device, torch.float16, cache_enabled=cache_enabled):
        with torch.autocast(device, torch.float16):
            before = model(x)
        model.weight.data += 1
        assert torch.equal(model(x), before) == cache_enabled
    with torch.autocast(device, torch.float16):
        assert not torch.equal(model(x), before)


def test_a_norm_without_weights_keeps_its_statistics_in_fp32():
    torch.manual_seed(0)
    values, gradient = (torch.randn(2, 3, 4096) + 30).half(), torch.randn(2, 3, 4096).half()

    def input_gradient(x):
        return torch.autograd.grad(F.instance_norm(x.requires_grad_()), x, (x.detach() - 30 + gradient).to(x))[0]

    wanted = input_gradient(values.float())
    assert (input_gradient(values.clone()) - wanted).norm() < 1e-3 * wanted.norm()


def test_a_stock_scaler_cannot_unscale_bfloat16(device):
    weight, scaler = nn.Parameter(torch.ones(2, dtype=torch.bfloat16)), torch.amp.GradScaler(device)
    scaler.scale(weight.sum()).backward()
    with pytest.raises(NotImplementedError, match="unscale_cuda\" not implemented for 'BFloat16'"):
        scaler.step(torch.optim.SGD([weight]))
