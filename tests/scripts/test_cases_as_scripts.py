"""A case gets the same verdict, line and map as a script that it gets as a model file."""

import contextlib
import json
import runpy
import tempfile
from pathlib import Path

import pytest
import torch

from tests import zoo

IN_FP16 = """
torch.manual_seed(0)
assert torch.cuda.is_available()
model = build_model().cuda()
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cuda")
for batch in batches():
    if isinstance(batch, dict):
        batch = {key: one.to("cuda") for key, one in batch.items()}
    else:
        batch = [one.cuda() for one in batch] if isinstance(batch, tuple) else batch.pin_memory().to("cuda:0")
    with torch.autocast("cuda"):
        value = loss(model, batch)
    scaler.scale(value).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    torch.cuda.synchronize()
"""
IN_FP32 = """
torch.manual_seed(0)
model = build_model()
optimizer = torch.optim.Adam(model.parameters())
for batch in batches():
    optimizer.zero_grad()
    loss(model, batch).backward()
    optimizer.step()
"""
# One of each way in which a fault is found, in a module or in the loss code, with the steps that show it.
ONE_OF_EACH = {
    "bce_after_sigmoid": 2,
    "focal_loss": 2,
    "linear_attention": 2,
    "mask_constant": 2,
    "rare_batch": 6,
    "rotary_positions": 2,
}
OTHERS = """attention_logits broken_in_fp32 distance_cancels eps_rounds_to_zero ffn_outlier gram_matrix healthy_convnet
    healthy_promoted healthy_recurrent healthy_transformer late_overflow mask_added_twice no_scale_fits silent_norm
    tiny_gradients"""
SWEEP = [
    pytest.param(name, zoo.EXPECTED[name].get("steps", 6), marks=pytest.mark.long, id=f"{name}-in-full")
    for name in [*ONE_OF_EACH, *OTHERS.split()]
]


def results(cli, source, verdict, *options):
    """The first error and the map. Each call has a folder of its own, so it can read no earlier report or study."""
    with contextlib.chdir(tempfile.mkdtemp(dir=Path.cwd())):
        Path("train.py").write_text(source)
        scanned = cli("scan", "train.py", *options, "--device", "cpu", "--json", "report.json")
        assert scanned.exit_code == (0 if verdict == "safe" else 1), scanned.output
        report = json.loads(Path("report.json").read_text())
        # A script that cannot be captured is watched instead.
        assert (report["run"]["command"], report["verdict"]) == ("scan", verdict)
        tuned = cli("tune", "--json", "tuning.json")
        assert tuned.exit_code == (1 if verdict == "broken-in-fp32" else 0), tuned.output
        found = json.loads(Path("tuning.json").read_text())["map"]
    errors = [(one["code"], one["module"], one["line"]) for one in report["findings"] if one["severity"] == "error"]
    return errors[:1], found and (found["loss"], found["modules"])


@pytest.mark.parametrize(("name", "steps"), [*ONE_OF_EACH.items(), *SWEEP])
@pytest.mark.slow
def test_both_kinds_of_script_agree_with_the_model_file(cli, name, steps):
    source, verdict = (zoo.CASES / f"{name}.py").read_text(), zoo.EXPECTED[name]["verdict"]
    wanted = results(cli, source, verdict, "--steps", steps)
    for loop in (IN_FP16, IN_FP32):
        assert results(cli, source + loop, verdict, "--script", "--steps", steps) == wanted


TO_THE_END = """
import itertools
torch.manual_seed(0)
model, losses = build_model(), []
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
first = torch.cat([weight.detach().flatten() for weight in model.parameters()])
for batch in itertools.islice(itertools.cycle(batches()), {steps}):
    optimizer.zero_grad()
    losses.append(loss(model, batch))
    losses[-1].backward()
    optimizer.step()
moved = torch.cat([weight.detach().flatten() for weight in model.parameters()]) - first
torch.save((torch.stack(losses).detach().float(), moved), "result.pt")
"""
CURABLE = [name for name, expected in zoo.EXPECTED.items() if "cure" in expected]


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=() if one == "focal_loss" else pytest.mark.long) for one in CURABLE]
)
def test_a_plain_fp32_script_trains_in_fp16_after_scan_tune_and_run(cli, name):
    steps = zoo.EXPECTED[name].get("steps", 8)
    Path("train.py").write_text((zoo.CASES / f"{name}.py").read_text() + TO_THE_END.format(steps=2 * steps + 24))
    runpy.run_path("train.py")
    wanted, wanted_move = torch.load("result.pt")
    assert cli("scan", "train.py", "--script", "--steps", steps).exit_code == 1
    tuned = cli("tune")
    assert "fp16doctor run --amp --map precision_map.json" in tuned.stdout, tuned.output
    assert cli("run", "--amp", "--map", "precision_map.json", "train.py").exit_code == 0
    losses, moved = torch.load("result.pt")
    assert (bool(losses.isfinite().all()), torch.equal(losses, wanted)) == (True, False)
    assert float(losses[-8:].mean()) == pytest.approx(float(wanted[-8:].mean()), rel=0.1)
    assert torch.cosine_similarity(moved, wanted_move, 0) > 0.8
