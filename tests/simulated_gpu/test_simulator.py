"""The simulated cards behave as GPUs do, in the ways that the other tests count on."""

import pytest

pytestmark = pytest.mark.slow


def test_cards_have_their_own_tensors_generators_autocast_and_memory_limit(cards):
    code = """
        import io, pytest, torch
        from torch import nn

        first, second = torch.ones(2, device="cuda"), torch.ones(2, device="cuda:1")
        assert (first + torch.tensor(2.0)).tolist() == [3, 3]
        for other in (second, torch.ones(2)):
            with pytest.raises(RuntimeError, match="same device"):
                first + other
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            first.to("cuda:2")

        torch.manual_seed(0)
        drawn = torch.rand(4, device="cuda:0").tolist()
        assert torch.rand(4, device="cuda:1").tolist() == drawn != torch.rand(4, device="cuda:0").tolist()

        layer = nn.Linear(2, 2).cuda()
        with torch.autocast("cuda"):
            assert (layer(first).dtype, layer(first).exp().dtype) == (torch.float16, torch.float32)
        nn.DataParallel(layer)(torch.ones(6, 2)).sum().backward()
        assert layer.bias.grad.tolist() == [6, 6]

        torch.save(second, saved := io.BytesIO())
        assert torch.load(io.BytesIO(saved.getvalue())).device == second.device
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**20, device="cuda")
        print(torch.cuda.device_count())
    """
    assert cards(2, memory=2**20).snippet(code) == "2\n"
