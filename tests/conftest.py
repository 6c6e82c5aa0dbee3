import os

import pytest
import torch
from typer.testing import CliRunner

import fp16doctor
from fp16doctor.cli import app
from fp16doctor.emulation.switch import is_emulating
from fp16doctor.runtime.precision import _emulating

# Test processes share a few cores, and the models are too small to gain from threads.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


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
def cli():
    def run(*arguments):
        return CliRunner().invoke(app, [str(each) for each in arguments], env={"COLUMNS": "80"}, catch_exceptions=False)

    return run
