"""Every case and loop through `scan` and `fix`, and some patched programs run to their end without fp16doctor."""

import contextlib
import io
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from fp16doctor.emulation.switch import cuda_numerics
from tests.zoo import CASES, EXPECTED, ROOT

pytestmark = pytest.mark.long

LOOPS = ROOT / "tests" / "loops"
PROGRAMS = {CASES / f"{name}.py": (one["verdict"], one.get("steps", 8)) for name, one in EXPECTED.items()}
PROGRAMS |= {
    LOOPS / f"{name}.py": (one["verdict"], 30)
    for name, one in json.loads((LOOPS / "expected.json").read_text()).items()
}
NO_PATCH = {
    # They fail in FP32 too.
    *("broken_in_fp32", "nan_in_data", "sinkhorn_exp"),
    # The fault is in a stock layer of a Sequential, or in a scaler that the file does not hold.
    *("rare_batch", "tiny_activations", "tiny_gradients", "complex_weights"),
    # A hand-written update would have to be redesigned.
    "sam_scaled_ascent",
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_faulty_program_is_patched_once_and_a_healthy_one_never(cli, program):
    verdict, steps = PROGRAMS[program]
    copy = Path(shutil.copy(program, "."))
    cli("scan", copy, "--steps", steps, "--mode", EXPECTED.get(program.stem, {}).get("mode", "autocast"))
    result = cli("fix", "--apply")
    assert result.exit_code == (program.stem in NO_PATCH), result.stdout
    assert (copy.read_bytes() != program.read_bytes()) == (verdict != "safe" and program.stem not in NO_PATCH)
    if verdict != "safe" and program.stem not in NO_PATCH:
        assert cli("fix").stdout.startswith("nothing to do")


def losses(source):
    with cuda_numerics("cpu", torch.float16), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(source, {})
    return [float(one) for one in re.findall(r"loss (\S+)", printed.getvalue())]


@pytest.mark.parametrize("name", ["minmax_tied_scores", "pixel_ce_mean", "ssim_dark_images", "scaler_per_epoch"])
def test_a_patched_script_learns_as_it_does_in_fp32(cli, name):
    copy = Path(shutil.copy(ROOT / "tests" / "whole_scripts" / f"{name}.py", "."))
    original = copy.read_text()
    cli("scan", copy, "--steps", 24 if name == "scaler_per_epoch" else 8)
    assert cli("fix", "--apply").exit_code == 0
    in_fp32 = losses(original.replace("dtype=torch.float16", "enabled=False"))
    # A scaler skips its first few steps, so the two runs are compared by how far each has come.
    close = pytest.approx(in_fp32[-1], rel=0.05, abs=0.01 * in_fp32[0])
    assert losses(copy.read_text())[-1] == close
    assert losses(original)[-1] != close


@pytest.mark.parametrize("name", ["pooler_transient", pytest.param("distilgpt2_layer_norm", marks=pytest.mark.hub)])
def test_a_patched_model_gives_fp32s_outputs_after_a_plain_half(cli, name):
    copy = Path(shutil.copy(Path(__file__).with_name(f"{name}.py"), "."))
    cli("scan", copy, "--mode", "inference", "--steps", 1)
    assert cli("fix", "--apply").exit_code == 0
    patched = runpy.run_path(str(copy))
    model, batch = patched["build_model"]().eval(), next(iter(patched["batches"]()))
    with torch.no_grad(), cuda_numerics("cpu", torch.float16):
        wanted = patched["infer"](model, batch)
        got = patched["infer"](model.half(), batch.half() if batch.is_floating_point() else batch)
    assert got.dtype == torch.float16
    assert (got - wanted).norm() < 0.01 * wanted.norm()
