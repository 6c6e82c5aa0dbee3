"""What a simulated card cannot show of a GPU, tested with stand-ins on the CPU. tests/gpu has the rest.

That is the cost of waiting for a device, its choice of attention kernel, its device asserts, and other cards than a T4.
"""

import contextlib
import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp16doctor
from fp16doctor.emulation import probes
from fp16doctor.emulation.switch import cuda_numerics
from fp16doctor.loop.patching import wrapped
from fp16doctor.replay.attention import one_attention_kernel
from fp16doctor.runtime.hardware import missing_kernels
from fp16doctor.torch_support import private
from fp16doctor.torch_support.full_precision import tf32_products
from tests import zoo

GPU = torch.device("cuda")
# Each makes the host wait for a GPU.
READS = ["item", "tolist", "numpy", "__bool__", "__float__", "__int__", "nonzero", "bincount", "equal", "unique"]


@contextlib.contextmanager
def counting_reads():
    reads, running = [], []

    def counted(original, *args, **kwargs):
        # A torch function mode makes the same call again.
        reads.extend([] if running else [original])
        running.append(original)
        try:
            return original(*args, **kwargs)
        finally:
            running.pop()

    with contextlib.ExitStack() as undo:
        for owner, name in itertools.product((torch.Tensor, torch), READS):
            if hasattr(owner, name):
                undo.enter_context(wrapped(owner, name, counted))
        yield reads


def transformer():
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(32, 2, 32, norm_first=True) for _ in range(12))
    return nn.Sequential(*layers, nn.Linear(32, 8))


def test_a_healthy_batch_of_a_scan_takes_at_most_twenty_reads():
    def count(steps):
        with counting_reads() as reads:
            assert fp16doctor.scan(transformer(), zoo.data(), zoo.classify, steps=steps).verdict == "safe"
        return len(reads)

    assert 0 < (count(4) - count(2)) / 2 <= 20


def test_a_traced_step_of_catch_takes_at_most_twenty_reads(apply):
    model = transformer()
    precision = apply(model, {"scaler": {"init_scale": 1024}}, catch=True)
    with counting_reads() as reads:
        zoo.train(model, precision, torch.optim.SGD(model.parameters()), zoo.data(1))
    # One for the loss, one for the scaler, and the trace's own.
    assert 2 < len(reads) <= 20


def test_a_healthy_step_of_watch_takes_at_most_twenty_reads(cli):
    Path("train.py").write_text(
        "import torch, types\nfrom tests import zoo\nfrom tests.test_on_a_gpu import transformer\n"
        "model, scaler = transformer(), torch.amp.GradScaler('cpu', 1024.0)\n"
        "amp = types.SimpleNamespace(scaler=scaler, autocast=lambda: torch.autocast('cpu', torch.float16))\n"
        "zoo.train(model, amp, torch.optim.SGD(model.parameters()), zoo.data())"
    )

    def count(steps):
        with counting_reads() as reads:
            assert cli("watch", "--steps", steps, "train.py").stdout.startswith("safe")
        return len(reads)

    assert 0 < count(2) - count(1) <= 20


@pytest.mark.parametrize(("head_size", "dropout", "is_efficient"), [(26, 0.1, False), (26, 0.0, True), (32, 0.1, True)])
def test_both_precisions_get_the_same_attention_kernel(monkeypatch, head_size, dropout, is_efficient):
    def allowed_kernels(*args, **kwargs):
        return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()

    monkeypatch.setattr(F, "scaled_dot_product_attention", allowed_kernels)
    with one_attention_kernel(GPU):
        allowed = F.scaled_dot_product_attention(*[torch.ones(1, 1, 2, head_size)] * 3, dropout_p=dropout)
    assert allowed == (False, is_efficient)


def test_nan_never_reaches_a_kernel_that_would_trip_a_device_assert():
    class DeviceAsserts(private.TorchDispatchMode):
        tripped = False

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.tripped |= op is torch.ops.aten.binary_cross_entropy.default and bool(args[0].isnan().any())
            return op(*args, **(kwargs or {}))

    def loss(model, batch):
        probabilities = model(batch[0]).float().sigmoid()
        with torch.autocast("cuda", enabled=False):
            return F.binary_cross_entropy(probabilities, torch.ones(32, 8))

    with DeviceAsserts() as gpu:
        report = fp16doctor.scan(zoo.loud_net(), zoo.data(), loss, steps=1)
    assert (gpu.tripped, report.findings[0].code, report.findings[0].module) == (False, "OV005", "0")


def test_bench_sets_tf32_after_the_newer_flag_has_been_used():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with tf32_products(GPU, False):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before


@pytest.fixture
def card(monkeypatch):
    def install(capability, architectures):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)

    return install


@pytest.mark.parametrize(
    ("capability", "architectures", "runs"),
    [
        ((8, 9), "sm_80 sm_86 sm_90a", True),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_80 sm_90 compute_90", True),
        ((7, 0), "sm_75 compute_75", False),
        ((9, 0), "gfx90a gfx942", True),
    ],
)
def test_a_binary_suits_its_own_generation_and_ptx_any_later_card(card, capability, architectures, runs):
    card(capability, architectures)
    assert (missing_kernels(GPU) is None) == runs


def test_check_gpu_lists_where_a_device_differs_from_the_emulation(cli):
    result = cli("check-gpu", "--device", "cpu")
    assert result.exit_code == 1
    assert "| exp widens | float16 inf | float32 1.63e+05 | differs |" in result.stdout
    assert "| linear narrows | float16 8 | float16 8 |  |" in result.stdout
    with cuda_numerics():
        raising = {
            name for name, probe in probes.PROBES.items() if probes.outcome(probe, torch.device("cpu")) == "raises"
        }
    assert raising == {"BCE is refused", "where with -1e9", "masked_fill with -1e9", "an FFT of 6 values"}


@pytest.mark.gpu
def test_the_emulation_agrees_with_this_card(cli):
    assert cli("check-gpu").exit_code == 0
