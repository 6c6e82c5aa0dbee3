import functools
import os
import subprocess
import sys

import pytest
import torch

import fp16doctor
from fp16doctor.emulation.switch import is_emulating
from fp16doctor.runtime.precision import _emulating
from tests import in_process, simulated_gpu

# Test processes share a few cores, and the models are too small to gain from threads.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("two_cards") and torch.cuda.device_count() != 2:
        pytest.skip("needs two CUDA devices")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FP16DOCTOR", raising=False)
    yield
    leaked = is_emulating()
    for precision in list(_emulating):
        precision.remove()
    assert not leaked, "the test left CUDA's numerics switched on"


@pytest.fixture
def apply():
    """`fp16doctor.apply` with CUDA's numerics, undone after the test."""
    applied = []

    def emulating(model, precision_map=None, **options):
        if isinstance(precision_map, dict):
            precision_map = {"schema": 1} | precision_map
        applied.append(fp16doctor.apply(model, precision_map, emulate_cuda=True, **options))
        return applied[-1]

    yield emulating
    for precision in applied:
        precision.remove()


@pytest.fixture
def cli(monkeypatch):
    """A command, with the user's code run in this process, which saves importing torch. No file is protected."""
    return functools.partial(in_process.invoke, monkeypatch)


@pytest.fixture
def command():
    """A command as a user runs it, in processes of its own."""

    def run(*arguments, **options):
        words = [sys.executable, "-m", "fp16doctor", *map(str, arguments)]
        return subprocess.run(words, capture_output=True, timeout=300, check=False, **{"text": True} | options)

    return run


@pytest.fixture(scope="session")
def cards():
    """`cards(2).command("scan", "train.py")` or `cards(1).snippet(code)`: a new process on simulated GPUs."""
    if reason := simulated_gpu.why_unavailable():
        pytest.skip(reason)
    return simulated_gpu.Cards
