"""Inference mode: a model as `.half().eval()` leaves it, judged by its outputs."""

import copy
import json
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import fp16doctor
from tests import zoo
from tests.cli.test_commands import validate

GEMMA = zoo.ROOT / "tests" / "real" / "tiny_gemma.py"


@pytest.mark.slow
def test_a_residual_stream_that_outgrows_fp16_is_named_and_cured_in_place(cli):
    assert cli("scan", GEMMA, "--mode", "inference", "--steps", 2, "--json", "report.json").exit_code == 1
    validate("report.json", "report")
    report = json.loads(Path("report.json").read_text())
    assert report["findings"][0]["module"].startswith("model.layers.")
    assert (report["generation"]["agreement"] < 0.9, report["bfloat16"]) == (True, "safe")
    assert cli("tune").exit_code == 0
    validate("precision_map.json", "map")

    torch.manual_seed(0)
    exact, tokens = runpy.run_path(str(GEMMA))["build_model"]().eval(), torch.randint(3, 512, (4, 16))
    wanted = exact.generate(tokens, max_new_tokens=16, do_sample=False)
    for dtype in (torch.float16, torch.float32):
        model = copy.deepcopy(exact).to(dtype)
        fp16doctor.apply(model, "precision_map.json")
        size = sum(weight.nbytes for weight in model.parameters())
        assert size < 0.51 * sum(weight.nbytes for weight in exact.parameters())
        assert (model(wanted).logits.argmax(-1) == exact(wanted).logits.argmax(-1)).float().mean() >= 0.9
        assert model.generate(tokens, max_new_tokens=4, do_sample=False)[:, :17].equal(wanted[:, :17])


def decoder(gain):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 3, 1))
    model[2].weight.data *= gain
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_image_decoder_is_judged_by_its_outputs_and_left_as_it_was(dtype):
    images, infer = list(torch.randn(4, 2, 3, 16, 16) * 4), lambda model, x: model(x)
    assert fp16doctor.scan(decoder(1).to(dtype), images, infer, steps=2, mode="inference").output_error < 0.01
    model = decoder(2e5).to(dtype)
    before = copy.deepcopy(model.state_dict())
    report = fp16doctor.scan(model, images, infer, steps=2, mode="inference")
    assert (report.verdict, report.findings[0].module, report.loss_scale) == ("broken", "2", None)
    tuned = fp16doctor.tune(model, images, infer, steps=2, mode="inference")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    wanted = copy.deepcopy(model).float()(images[0])
    fp16doctor.apply(model, tuned)
    result = model(images[0].half())
    assert (result.dtype, zoo.relative_error(result, wanted) < 0.01) == (torch.float16, True)


def test_run_enforces_a_map_for_inference_on_a_script(cli):
    Path("generate.py").write_text(
        "import torch\nfrom tests import zoo\n"
        "print(bool(zoo.loud_net().half().eval()(torch.ones(2, 32).half()).isfinite().all()))"
    )
    for modules, shown in (({}, "False"), ({"0": "fp32"}, "True")):
        Path("map.json").write_text(json.dumps({"schema": 2, "mode": "inference", "modules": modules}))
        assert cli("run", "--map", "map.json", "generate.py").stdout.strip() == shown


def test_an_overflow_that_a_clamp_hides_is_named_though_its_harm_is_modest():
    class Clamping(nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(-torch.finfo(x.dtype).max, torch.finfo(x.dtype).max).float() / 1e4

    model = Clamping(4, 4, bias=False)
    model.weight.data = torch.eye(4) * 8e3
    report = fp16doctor.scan(model, [torch.full((2, 4), 10.0)], lambda model, x: model(x), steps=1, mode="inference")
    assert (report.findings[0].code, report.findings[0].values["peak"]) == ("OV006", 8e4)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model[0]], ids=["whole", "part"])
def test_a_map_that_keeps_the_code_after_the_model_in_fp32_does_so_under_apply(apply, part):
    def infer(model, batch):
        return (part(model)(batch[0]) * 1e6).tanh() * (part(model)(batch[0]) * 1e6) / 1e6

    model, batch = zoo.mlp(), next(zoo.data())
    wanted = infer(model, batch)
    tuned = fp16doctor.tune(model, zoo.data(), infer, mode="inference", steps=1)
    assert (tuned.map.loss, tuned.map.modules) == ("fp32", {})
    apply(model, tuned)
    assert zoo.relative_error(infer(model, batch).detach(), wanted.detach()) < 0.01


def test_inputs_that_come_in_rising_order_are_no_growth():
    batches = [torch.full((4, 32), 2.0**power) for power in range(4, 12)]
    report = fp16doctor.scan(zoo.mlp(), batches, lambda model, x: model(x), mode="inference")
    assert (report.verdict, report.findings) == ("safe", ())


def test_a_model_that_raises_after_a_plain_half_is_broken_and_an_empty_map_cures_it():
    class Widens(nn.Linear):
        def forward(self, x):
            return super().forward(x).float()

    model, batches = nn.Sequential(Widens(16, 16), nn.Linear(16, 16)), [torch.randn(8, 16)]
    with pytest.raises(RuntimeError, match="dtype"):
        copy.deepcopy(model).half()(batches[0].half())
    options = {"batches": batches, "loss": lambda model, x: model(x), "mode": "inference"}
    assert [one.code for one in fp16doctor.scan(model, **options).findings] == ["OP002"]
    assert fp16doctor.scan(model, **options, precision_map={"schema": 1, "mode": "inference"}).verdict == "safe"
