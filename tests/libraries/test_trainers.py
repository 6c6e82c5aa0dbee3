"""A script for each library's trainer, through scan, tune and run, each in processes of its own."""

import importlib.util
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.libraries.test_adapter_and_scaler_scripts import SCRIPTS, printed, scanned, tuned

pytestmark = pytest.mark.long

DOWN_PROJ = "model.layers.1.mlp.down_proj"
# The script with stock AMP on the pretended GPU, and nothing else of ours.
STOCK_AMP = """
import os, runpy, sys
from fp16doctor.emulation.switch import as_on_a_gpu
sys.path.insert(0, os.path.dirname(sys.argv[1]))
with as_on_a_gpu(None):
    runpy.run_path(sys.argv[1], run_name="__main__")
"""


class Case(NamedTuple):
    """The library that a script needs, and the layers that its --overflow makes overflow."""

    library: str
    faulty: tuple[str, ...]
    # How far the cured run's losses may be from those in FP32.
    tolerance: float = 0.01


CASES = {
    "trl_sft": Case("trl", (DOWN_PROJ,)),
    "trl_dpo": Case("trl", (f"LlamaForCausalLM.{DOWN_PROJ}", f"LlamaForCausalLM#2.{DOWN_PROJ}")),
    "trl_grpo": Case("trl", (DOWN_PROJ,)),
    "sentence_embeddings": Case("sentence_transformers", ("0.model.encoder.layer.1.output.dense",), 0.05),
    "diffusers_accelerate": Case("diffusers", ("down_blocks.0.resnets.0.conv1",)),
    "lightning_fabric_loop": Case("lightning", ("hidden",)),
    "ultralytics_detect": Case("ultralytics", ("model.2.conv",), 0.05),
}


@pytest.fixture(params=CASES)
def name(request, monkeypatch, tmp_path):
    if importlib.util.find_spec(library := CASES[request.param].library) is None:
        pytest.skip(f"needs {library}")
    offline = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": tmp_path}
    for variable, value in (offline | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(variable, str(value))
    return request.param


def losses_in_python(*arguments, **variables):
    words, environment = [sys.executable, *arguments], os.environ | variables
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300, check=False)
    return printed(done, "losses")


def test_a_healthy_script_is_safe_in_its_own_fp16_and_run_gives_its_losses(command, name):
    script = SCRIPTS / f"{name}.py"
    report = scanned(command, script)
    assert report["verdict"] == "safe", report["findings"]
    assert tuned(command, script)["modules"] == {}
    # Without --amp, this is refused unless the library has switched its FP16 on.
    losses = printed(command("run", "--catch", script), "losses")
    assert len(losses) == 8
    assert losses == pytest.approx(losses_in_python("-c", STOCK_AMP, script), rel=1e-5)


def test_a_planted_overflow_is_named_and_cured(command, name):
    script, faulty = SCRIPTS / f"{name}.py", CASES[name].faulty
    report = scanned(command, script, "--", "--overflow")
    first = report["findings"][0]
    assert (report["verdict"], first["code"][:2], first["module"]) == ("broken", "OV", faulty[0])
    assert tuned(command, script, "--", "--overflow")["modules"] == dict.fromkeys(faulty, "fp32")
    losses = printed(command("run", "--map", "precision_map.json", script, "--overflow"), "losses")
    # With no GPU the libraries train in FP32, apart from Fabric, which must be told to.
    wanted = losses_in_python(script, "--overflow", LT_PRECISION="32-true")
    assert len(losses) == 8
    assert losses == pytest.approx(wanted, rel=CASES[name].tolerance, abs=1e-3)
