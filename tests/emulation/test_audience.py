"""Who is told of the pretended GPU."""

import pytest
import torch

import fp16doctor
from fp16doctor.emulation.switch import as_on_a_gpu

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the true answer would be the same")


def answer_in(module, question):
    """What the question gives in the code of an installed module."""
    code = compile(question, f"/env/site-packages/{module.replace('.', '/')}.py", "eval")
    return eval(code, {"__name__": module, "torch": torch})


@pytest.mark.parametrize(("module", "count"), [("any_library.loader", 1), ("bitsandbytes.cextension", 0)])
def test_a_library_is_told_unless_it_would_load_kernels(module, count):
    with as_on_a_gpu("cpu"):
        assert answer_in(module, "torch.cuda.is_available(), torch.cuda.device_count()") == (bool(count), count)


@pytest.mark.parametrize("owner", ["torch.backends.mps", "torch.mps"])
def test_apples_gpu_is_hidden_while_the_cpu_stands_in_for_cuda(monkeypatch, owner):
    monkeypatch.setattr(f"{owner}.is_available", lambda: True)
    with as_on_a_gpu(None):
        assert not any(answer_in(module, f"{owner}.is_available()") for module in ("__main__", "transformers.utils"))
    assert answer_in("__main__", f"{owner}.is_available()")


def test_a_library_still_picks_the_cpus_kernel_for_a_tensor():
    with as_on_a_gpu("cpu"):
        assert (torch.ones(1).is_cuda, answer_in("any_library.ops", "torch.ones(1).is_cuda")) == (True, False)


def test_in_a_notebook_no_library_gets_an_answer_that_it_could_keep_after_the_block():
    with fp16doctor.capture():
        assert (torch.cuda.is_available(), answer_in("any_library", "torch.cuda.is_available()")) == (True, False)


@pytest.mark.parametrize(
    "question",
    [
        "torch.cuda.random.set_rng_state(torch.cuda.random.get_rng_state())",
        "torch.cuda.memory.mem_get_info()",
        "torch.cuda.is_current_stream_capturing()",
        "torch.cuda.get_device_properties(0).L2_cache_size",
    ],
)
def test_what_a_trainer_goes_on_to_ask_needs_no_driver(question):
    with pytest.raises((AssertionError, RuntimeError)):
        answer_in("any_library", question)
    with as_on_a_gpu("cpu"):
        answer_in("any_library", question)
