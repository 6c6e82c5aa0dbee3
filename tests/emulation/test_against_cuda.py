"""The emulation beside PyTorch's own CUDA autocast kernels, which run on fake tensors without a card."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fp16doctor.emulation import autocast_kernels, cuda_policy
from fp16doctor.emulation.switch import cuda_numerics
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import narrow
from fp16doctor.torch_support.trees import map_tensors, tensors_in


def test_the_table_holds_every_op_that_cuda_autocast_handles():
    ours = set(autocast_kernels.rules()) - cuda_policy.RECURRENT - cuda_policy.FOURIER
    assert ours == {name for name in private.ops_with_kernel("AutocastCUDA") if "cudnn" not in name}


def first_sample(info):
    for sample in info.sample_inputs("cpu", torch.float32):
        if any(tensor.numel() > 1 for tensor in tensors_in(sample.input)):
            return map_tensors(narrow, (sample.input, sample.args, sample.kwargs))
    return None


def outcome(info, sample):
    first, args, kwargs = sample
    try:
        return [tensor.dtype for tensor in tensors_in(info.op(first, *args, **kwargs))]
    except Exception as error:
        return error


def on_fake_cuda(info, sample):
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = map_tensors(lambda real: torch.empty(real.shape, dtype=real.dtype, device="cuda"), sample)
        torch.set_autocast_enabled("cuda", True)
        try:
            return outcome(info, fake)
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.fixture(scope="module")
def outcomes():
    from torch.testing._internal.common_methods_invocations import op_db

    found = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info in op_db:
            if torch.float32 in info.supported_dtypes("cpu") and (sample := first_sample(info)):
                cuda = on_fake_cuda(info, sample)
                with cuda_numerics(), torch.autocast("cpu", torch.float16):
                    ours = outcome(info, sample)
                found[info.full_name] = (cuda, ours, torch.float16 in info.supported_dtypes("cuda"))
    return found


@pytest.mark.slow
def test_ops_return_the_dtypes_that_cuda_returns(outcomes):
    both = {name: pair for name, (*pair, _) in outcomes.items() if all(isinstance(side, list) for side in pair)}
    differing = {name.split(".mvl")[0] for name, (cuda, ours) in both.items() if cuda != ours}
    assert len(both) > 495
    # These call softmax or sum from inside their kernels, which fake tensors never enter.
    assert differing <= {"mvlgamma", "_softmax_backward_data", "torch.ops.aten._safe_softmax.default"}


@pytest.mark.slow
def test_ops_raise_where_cuda_has_no_fp16_kernel_and_only_there(outcomes):
    raising = {name for name, (_, ours, kernel) in outcomes.items() if kernel and isinstance(ours, Exception)}
    # The FFT samples have lengths that cuFFT refuses too, and the jiterator needs a card.
    assert {name for name in raising if not name.startswith(("fft.", "jiterator"))} == {
        "nn.functional.binary_cross_entropy"
    }
    running = {name for name, (_, ours, kernel) in outcomes.items() if not kernel and isinstance(ours, list)}
    widened_first = {"cdist", "nn.functional.pdist", "norm.nuc"}
    assert running <= widened_first | {"lu_unpack", "linalg.matrix_power"}
