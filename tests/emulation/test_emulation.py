import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp16doctor.emulation.switch import cuda_numerics
from fp16doctor.recording.ops import OpRecorder
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.torch_support.random_draws import RandomState


def fp16():
    return torch.autocast("cpu", torch.float16)


def test_a_product_is_the_fp32_product_of_rounded_inputs_rounded_once():
    a, b = torch.randn(40, 300), torch.randn(300, 20)
    with cuda_numerics(), fp16():
        got = a @ b
    assert torch.equal(got, (a.half().float() @ b.half().float()).half())


def test_sum_and_softmax_are_widened_unless_the_caller_names_a_dtype():
    x = torch.ones(8).half()
    with cuda_numerics(), fp16():
        assert (x.sum().dtype, x.softmax(0).dtype) == (torch.float32, torch.float32)
        assert (x.sum(dtype=torch.float16).dtype, x.softmax(0, dtype=torch.float16).dtype) == (torch.float16,) * 2


def test_bfloat16_autocast_is_untouched():
    x = torch.randn(8, 8)

    def results():
        with torch.autocast("cpu", torch.bfloat16):
            return [
                x @ x,
                (x @ x).exp(),
                (x @ x).sum(),
                F.mse_loss(x @ x, x),
                F.binary_cross_entropy(x.sigmoid(), x * 0),
            ]

    wanted = results()
    with cuda_numerics():
        got = results()
    assert [(each.dtype, each.tolist()) for each in got] == [(each.dtype, each.tolist()) for each in wanted]


def test_the_stock_kernels_return_only_when_the_last_user_leaves():
    def exp_dtype():
        with fp16():
            return torch.ones(2).half().exp().dtype

    with cuda_numerics():
        with cuda_numerics():
            pass
        assert exp_dtype() == torch.float32
    assert exp_dtype() == torch.float16


def test_ffts_run_for_powers_of_two_only():
    with cuda_numerics(), fp16():
        spectrum = torch.fft.rfft(torch.ones(16).half())
        assert torch.fft.irfft(spectrum).tolist() == [1.0] * 16
        with pytest.raises(RuntimeError, match="powers of two"):
            torch.fft.rfft(torch.ones(12).half())


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_run_in_fp16_as_under_cudnn(layer):
    rnn, x = layer(4, 8), torch.randn(5, 2, 4)
    with cuda_numerics(), fp16():
        got = rnn(x)[0]
    assert got.dtype == torch.float16
    torch.testing.assert_close(got.float(), rnn(x)[0], atol=3e-3, rtol=0)


@pytest.mark.parametrize("draw", [torch.randn_like, torch.rand_like, F.dropout, lambda x: x.clone().normal_()])
def test_fp16_draws_what_fp32_drew(draw):
    state = RandomState()
    wanted = draw(torch.ones(1000))
    state.restore()
    with OpRecorder(ModuleTracker({})):
        assert torch.equal(draw(torch.ones(1000).half()), wanted.half())


def test_an_in_place_product_keeps_its_number_in_fp32():
    """As the stock kernels of the CPU and of CUDA do."""
    wanted = torch.full((2,), 1e-3).half().mul_(1e5)
    with cuda_numerics():
        assert torch.full((2,), 1e-3).half().mul_(1e5).equal(wanted)
    assert wanted.isfinite().all()


def test_code_that_is_compiled_after_the_emulation_has_ended_gets_its_gradients():
    def gradient_of(factor):
        torch.compiler.reset()
        x = torch.ones(3, requires_grad=True)
        torch.compile(lambda x: x * factor / 2, backend="aot_eager")(x).sum().backward()
        return x.grad.tolist()

    with cuda_numerics():
        assert gradient_of(4.0) == [2.0] * 3
    assert gradient_of(6.0) == [3.0] * 3
