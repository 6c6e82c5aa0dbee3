"""Runs the tests that need a GPU on simulated cards, many in each process."""

import json
from pathlib import Path

import pytest

from tests.zoo import CASES, EXPECTED, ROOT

pytestmark = pytest.mark.slow

SAME_VERDICT = f"{ROOT}/tests/diagnosis/test_cases.py::test_a_real_gpu_gives_the_emulations_verdict"
A_FEW_CASES = ["bce_after_sigmoid", "complex_weights", "cuda_guard", "frozen_half_base", "poisoned_buffer"]
# Their verdicts rest on a kernel in which CUDA differs from the CPU, or on one that only CUDA has.
NEED_CUDAS_KERNELS = {
    "healthy_recurrent",
    "large_clamp_bound",
    "long_half_batch",
    "scatter_mean",
    "where_scalar",
    "zero_dim_divisor",
}
# It opens the CPU's autocast, by name.
FOR_A_CPU = {"own_autocast"}


def assert_all_pass(cards, *arguments):
    options = ["--quiet", "--tb=short", "-p", "no:cacheprovider", "--basetemp", Path("inner").resolve()]
    done = cards.python("-m", "pytest", *options, *arguments)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    # Without a card each of them would be skipped.
    assert "skipped" not in done.stdout.splitlines()[-1]


@pytest.mark.parametrize("count", [1, 2])
def test_the_runtime_and_the_commands_work_on_cards(cards, count):
    cases = [f"{SAME_VERDICT}[{name}]" for name in A_FEW_CASES]
    marks = "gpu and not long" + " and not two_cards" * (count == 1)
    assert_all_pass(cards(count), "-m", marks, ROOT / "tests/gpu", *cases)


@pytest.mark.long
@pytest.mark.parametrize("count", [1, 2])
def test_every_case_gets_the_emulations_verdict_on_cards(cards, count):
    cases = [f"{SAME_VERDICT}[{name}]" for name in EXPECTED if name not in NEED_CUDAS_KERNELS | FOR_A_CPU]
    assert_all_pass(cards(count), "-m", "gpu", *cases)


@pytest.mark.long
def test_the_longest_tests_for_a_gpu_pass_on_two_cards(cards):
    assert_all_pass(cards(2), "-m", "gpu and long", ROOT / "tests/gpu")


def test_a_commands_worker_runs_on_the_card_that_is_asked_for(cards):
    done = cards(2).command("scan", CASES / "focal_loss.py", "--device", "cuda:1", "--json", "report.json")
    assert done.returncode == 1, done.stderr
    assert "(simulated)" in done.stdout
    assert json.loads(Path("report.json").read_text())["findings"][0]["code"] == EXPECTED["focal_loss"]["code"]
