import pytest
import torch

from fp16doctor.emulation.switch import cuda_numerics

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
X = torch.ones(2, 2)
# Libraries make their decorators when they are imported, which may be before the emulation starts.
EARLY_GUARD = torch.autocast("cuda", enabled=False)


def fp16():
    return torch.autocast("cpu", torch.float16)


@pytest.mark.parametrize(
    "guard",
    [
        lambda: EARLY_GUARD,
        lambda: torch.autocast("cuda", enabled=False),
        lambda: torch.cuda.amp.autocast(enabled=False),
        lambda: torch.autocast(device_type="cuda", dtype=torch.float32),
    ],
)
def test_a_guard_written_for_cuda_keeps_a_product_in_fp32(guard):
    with cuda_numerics("cpu"), fp16():
        with guard():
            assert (X @ X).dtype == torch.float32
        assert (X @ X).dtype == torch.float16


def test_cudas_autocast_and_scaler_work_on_the_cpu_and_stop_with_the_emulation():
    with cuda_numerics("cpu"):
        with torch.autocast("cuda"):
            assert (X @ X).dtype == torch.float16
        assert (X @ X).dtype == torch.float32
        assert torch.cuda.amp.GradScaler().scale(torch.tensor(1.0)) == 65536
    with fp16(), torch.autocast("cuda", enabled=False):
        assert (X @ X).dtype == torch.float16


def test_the_bare_queries_see_the_cpus_autocast():
    with cuda_numerics("cpu"):
        with fp16():
            assert (torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")) == (True, torch.float16)
        assert not torch.is_autocast_enabled()


def test_custom_fwd_casts_its_inputs_and_switches_autocast_off():
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            seen.append(x.dtype)
            return x @ x

    with cuda_numerics("cpu"), fp16():
        assert [Square.apply(X.half()).dtype, *seen] == [torch.float32] * 2
