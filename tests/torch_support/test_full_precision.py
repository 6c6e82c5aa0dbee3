"""Each test has a process of its own, since torch cannot unset a precision flag."""

import subprocess
import sys

import pytest
import torch

CHECK = """
import torch
from torch import backends
from fp16doctor.torch_support.full_precision import without_tf32

def read(flag):
    try:
        return eval(flag)
    except RuntimeError:
        return "raises"

OLDER = ["backends.cudnn.allow_tf32", "backends.cuda.matmul.allow_tf32", "torch.get_float32_matmul_precision()"]
NEWER = [f"backends.{name}.fp32_precision" for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")]
NEWER = NEWER if hasattr(backends, "fp32_precision") else []
%s
before = {flag: read(flag) for flag in OLDER + NEWER}
with without_tf32(torch.device("cuda")):
    if before[OLDER[0]] != "raises":
        # As Transformers does around its CTC loss.
        with backends.cudnn.flags(enabled=False):
            pass
    assert all(read(flag) in (False, "highest") for flag in OLDER if before[flag] != "raises")
    assert all(read(flag) in ("ieee", "none") for flag in NEWER)
assert {flag: read(flag) for flag in before} == before
"""


@pytest.mark.parametrize(
    "setting",
    [
        "",
        "torch.set_float32_matmul_precision('medium')",
        "backends.cuda.matmul.allow_tf32 = True",
        "backends.fp32_precision = 'tf32'",
        "backends.cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_tf32_is_off_for_a_while_and_every_flag_that_could_be_read_still_can(setting):
    if "fp32_precision" in setting and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("the newer flags came with torch 2.9")
    done = subprocess.run([sys.executable, "-c", CHECK % setting], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
