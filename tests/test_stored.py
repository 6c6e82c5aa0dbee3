"""What earlier releases stored must open whole. Add files to tests/stored for a new format, and change none."""

import json
import shutil
from pathlib import Path

import optuna
import pytest
import torch
from torch import nn

import fp16doctor
from fp16doctor.emulation.switch import cuda_numerics
from fp16doctor.replay.step_runner import Settings
from fp16doctor.tuning.storage import open_storage
from fp16doctor.tuning.tuner import Options, tune
from fp16doctor.workload.workload import Workload
from tests import zoo

STORED = zoo.ROOT / "tests" / "stored"


@pytest.mark.parametrize("name", ["map-1.json", "map-2.json", "map-2-inference.json"])
def test_a_map_of_each_format(name):
    assert fp16doctor.load(STORED / name).to_dict() == json.loads((STORED / name).read_text())


def test_runtime_state_of_format_1(apply):
    precision, saved = apply(zoo.loud_net(), catch=True), json.loads((STORED / "state-1.json").read_text())
    precision.load_state_dict(saved)
    assert precision.stats() == {"scale": 512, "steps": 5, "skipped_steps": 1, "promotions": 1}
    assert precision.map.modules == {"0": "fp32", "0.inner": "fp16"}
    ours = json.loads(json.dumps(precision.state_dict()))["scaler"]["fp16doctor"]
    assert ours["settings"]["hysteresis"] == 2
    assert saved["scaler"]["fp16doctor"]["progress"]["catch"].items() <= ours["progress"]["catch"].items()


def small_net():
    return nn.Sequential(nn.Linear(32, 8), nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 8))


@pytest.mark.parametrize("mode", ["autocast", "master"])
def test_a_pickled_model_of_format_1_still_runs_under_its_map(mode):
    saved = torch.load(STORED / f"model-{mode}-1.pt", weights_only=False)
    model, dtypes = saved["model"], []
    for layer in (model[1][0], model[1][1]):
        layer.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    with cuda_numerics(), torch.autocast("cpu", torch.float16, enabled=mode == "autocast"):
        output = model(next(zoo.data())[0])
    assert dtypes == [torch.float16, torch.float32]
    torch.testing.assert_close(output.float(), saved["output"], rtol=2e-3, atol=1e-3)


def test_runtime_state_with_factors(apply):
    precision = apply(small_net(), STORED / "map-2.json")
    precision.load_state_dict(json.loads((STORED / "state-1-with-map-2.json").read_text()))
    assert precision.stats() == {"scale": 64, "steps": 3, "skipped_steps": 1, "promotions": 0}
    assert precision.map.rescale == {"0": {"output": 64}, "2": {"gradient": 4096}}


def test_a_pickled_model_keeps_its_factors():
    saved, x = torch.load(STORED / "model-rescaled-2.pt", weights_only=False), next(zoo.data())[0]
    with cuda_numerics(), torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(saved["model"](x).float(), saved["output"], rtol=2e-3, atol=1e-3)
        # FP16 alone could not hold this input.
        assert saved["model"][0](x * 1e5).isfinite().all()


@pytest.mark.parametrize("mode", ["master", "memory-efficient"])
def test_half_weight_optimizer_state_of_format_1_resumes_the_run(apply, mode):
    saved, model = torch.load(STORED / f"optimizer-{mode}-1.pt"), small_net()
    precision = apply(model, {"mode": mode, "modules": {"1": "fp32", "1.0": "fp16"}})
    optimizer = precision.prepare(torch.optim.AdamW(model.parameters()))
    for name, owner in {"model": model, "optimizer": optimizer, "precision": precision}.items():
        owner.load_state_dict(saved[name])
    for part in ("state", "fp16doctor"):
        loaded = {key: optimizer.state_dict()[part][key] for key in saved["optimizer"][part]}
        torch.testing.assert_close(loaded, saved["optimizer"][part], rtol=0, atol=0)
    assert zoo.train(model, precision, optimizer, zoo.data(4, seed=2)) == pytest.approx(saved["next_losses"], rel=1e-3)


def test_a_study_of_format_1_resumes(monkeypatch):
    # A study is tied to the torch release that it ran on.
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.13.0+cpu"))
    journal = shutil.copy(STORED / "study-1.log", "study.log")
    workload = Workload("loud_net", zoo.loud_net, zoo.data, zoo.classify)
    tuning = tune(workload, Settings(steps=2, device="cpu"), Options(storage=journal))
    assert len(optuna.get_all_study_names(open_storage(journal))) == 1
    assert [row.passed for row in tuning.history[:3]] == [False, True, True]
    assert tuning.map.modules == {"0": "fp32", "0.inner": "fp16"}
    assert "OV005" in tuning.map.reasons["0"]


def test_a_pickled_scaler_goes_on_with_its_settings():
    scaler = torch.load(STORED / "scaler-1.pt", weights_only=False)
    weight, scales = nn.Parameter(torch.ones(())), []
    optimizer = torch.optim.SGD([weight])
    # It was saved at 256 after one overflow, with a hysteresis of 3 and a floor of 100.
    for _ in range(3):
        scaler.scale(weight * torch.inf).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert (scales, weight.item()) == ([256, 128, 100], 1)


def test_a_pickled_model_in_bfloat16_still_runs_under_its_map():
    saved = torch.load(STORED / "model-bf16-2.pt", weights_only=False)
    model, dtypes = saved["model"], []
    for layer in (model[1][0], model[1][1]):
        layer.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        output = model(next(zoo.data())[0])
    assert dtypes == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(output.float(), saved["output"], rtol=2e-2, atol=1e-2)


def test_a_pickled_model_for_inference_still_runs_under_its_map():
    saved = torch.load(STORED / "model-inference-2.pt", weights_only=False)
    output = saved["model"](next(zoo.data())[0].half())
    torch.testing.assert_close(output, saved["output"], rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("options", [["--catch"], []], ids=["catch", "no catch"])
def test_a_scripts_checkpoint_from_run_resumes_with_its_promotions(cli, options):
    """It is of `run --catch resumable.py --steps 4`, in which catch promoted module 0."""
    saved = torch.load(shutil.copy(STORED / "run-checkpoint-1.pt", "checkpoint.pt"))
    result = cli("run", *options, "--save-map", "map.json", STORED / "resumable.py", "--steps", 4)
    assert result.exit_code == 0, result.output
    resumed = torch.load("checkpoint.pt")
    # Without the promotion the first loss would be NaN, even if catch then made it again.
    assert resumed["losses"] == pytest.approx(saved["next_losses"], rel=1e-3)
    assert resumed["scaler"]["scale"] == saved["scaler"]["scale"] == 128
    assert fp16doctor.load("map.json").modules == {"0": "fp32", "0.inner": "fp16"}


@pytest.mark.parametrize(
    ("name", "source", "run", "modules"),
    [
        # scan rotary.py --steps 2 --seed 5 --device cpu --dtype bf16
        ("rotary", zoo.CASES / "rotary_positions.py", {"steps": 2, "seed": 5, "dtype": "bf16"}, {"rotary": "fp32"}),
        # scan script.py --steps 2 --skip 1 -- --steps 40
        ("script", STORED / "resumable.py", {"steps": 2, "seed": 0}, {"0": "fp32", "0.inner": "fp16"}),
        # watch --steps 2 watched.py --steps 40
        ("watched", STORED / "resumable.py", {"steps": 8, "seed": 0}, {"0": "fp32", "0.inner": "fp16"}),
    ],
    ids=["model file", "script", "watch"],
)
def test_a_bare_tune_repeats_a_last_scan_of_format_1(cli, name, source, run, modules):
    shutil.copy(source, f"{name}.py")
    Path(".fp16doctor").mkdir()
    shutil.copy(STORED / f"last-scan-{name}-1.json", ".fp16doctor/last_scan.json")
    result = cli("tune", "--json", "tuning.json")
    assert result.exit_code == 0, result.output
    tuning = json.loads(Path("tuning.json").read_text())
    assert run.items() <= tuning["run"].items()
    assert tuning["map"]["modules"] == modules
