"""A case gets the same verdict, line and map as a script that it gets as a model file."""

import json
from pathlib import Path

import pytest

from tests import zoo

IN_FP16 = """
torch.manual_seed(0)
assert torch.cuda.is_available()
model = build_model().cuda()
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cuda")
for batch in batches():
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
# One of each way in which a fault is found, in a module or in the loss code.
USUAL = ["attention_logits", "bce_after_sigmoid", "focal_loss", "mask_constant", "rare_batch", "rotary_positions"]
OTHERS = """broken_in_fp32 distance_cancels eps_rounds_to_zero ffn_outlier gram_matrix healthy_convnet healthy_promoted
    healthy_recurrent healthy_transformer late_overflow mask_added_twice no_scale_fits silent_norm tiny_gradients"""


def results(cli, *target):
    cli("scan", *target, "--device", "cpu", "--json", "report.json")
    report = json.loads(Path("report.json").read_text())
    first = next(
        (
            {key: one[key] for key in ("code", "module", "line")}
            for one in report["findings"]
            if one["severity"] == "error"
        ),
        None,
    )
    cli("tune", "--json", "tuning.json")
    found = json.loads(Path("tuning.json").read_text())["map"]
    return report["verdict"], first, found and (found["loss"], found["modules"])


@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS.split())])
def test_both_kinds_of_script_agree_with_the_model_file(cli, name):
    steps = ("--steps", zoo.EXPECTED[name].get("steps", 6))
    wanted = results(cli, zoo.CASES / f"{name}.py", *steps)
    assert wanted[0] == zoo.EXPECTED[name]["verdict"]
    for loop in (IN_FP16, IN_FP32):
        Path("train.py").write_text((zoo.CASES / f"{name}.py").read_text() + loop)
        assert results(cli, "train.py", "--script", *steps) == wanted
