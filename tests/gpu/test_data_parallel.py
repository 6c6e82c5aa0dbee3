"""Scripts under DataParallel keep their cards and their split of the batch, and are judged like any other."""

import json
import math
from pathlib import Path

import pytest

from tests.scripts.test_real_run import faults

pytestmark = [pytest.mark.gpu, pytest.mark.two_cards]

MODEL = """
import torch
from torch import nn
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 4)
        self.first.weight.data *= {gain}
    def forward(self, x, labels):
        print(x.device, len(x), file=open("seen.txt", "a"))
        logits = self.head(nn.functional.dropout(self.norm(self.first(x * 100)), 0.1).tanh())
        return {{"loss": nn.functional.cross_entropy(logits, labels)}}
rows = [{{"x": x, "labels": x[:4].argmax()}} for x in torch.randn(512, 16)]
"""
LOOPS = {
    "plain": """
model = nn.DataParallel(Net(), [0, 1]).cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=1024.0)
for batch in torch.utils.data.DataLoader(rows, 32):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = model(batch["x"].cuda(), labels=batch["labels"].cuda())["loss"].mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print("loss", loss.item())
""",
    "Trainer": """
from transformers import Trainer, TrainingArguments
options = {"per_device_train_batch_size": 16, "save_strategy": "no", "report_to": [], "logging_nan_inf_filter": False}
done = Trainer(Net(), TrainingArguments("out", num_train_epochs=1, fp16=True, **options), train_dataset=rows).train()
print("loss", done.training_loss)
""",
}


@pytest.fixture(params=LOOPS)
def write(request):
    return lambda gain: Path("train.py").write_text(MODEL.format(gain=gain) + LOOPS[request.param])


def report_of(cli, command):
    result = cli(command, "--steps", 2, "--json", "report.json", "train.py")
    assert result.exit_code in (0, 1), result.output
    return json.loads(Path("report.json").read_text())


def test_a_healthy_script_is_safe_and_every_run_keeps_its_split(cli, write):
    write(1)
    report = report_of(cli, "scan")
    assert (report["verdict"], 0 < report["gradient_error"] < 0.05) == ("safe", True), report["findings"]
    # Left to itself, Trainer uses no FP16 here.
    is_trainer = any("DataParallel no autocast" in one for one in report["run"]["caveats"])
    assert faults(report_of(cli, "watch")) == [("LP009", None)] * is_trainer
    assert set(Path("seen.txt").read_text().splitlines()) == {"cuda:0 16", "cuda:1 16"}


def test_an_overflow_inside_a_replica_is_named_and_cured(cli, write):
    write(1e4)
    assert report_of(cli, "scan")["findings"][0]["module"] == "first"
    tuned = cli("tune")
    assert tuned.exit_code == 0, tuned.output
    assert set(Path("seen.txt").read_text().splitlines()) == {"cuda:0 16", "cuda:1 16"}
    assert math.isfinite(float(cli("run", "--map", "precision_map.json", "train.py").stdout.split()[-1]))


HELD = """
class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net
    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.net(x * 100), labels)}
net = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4))
net[0].weight.data *= 1e4
"""


def test_a_module_that_holds_the_loss_has_no_part_in_the_names(cli):
    Path("train.py").write_text(MODEL.format(gain=1) + HELD + LOOPS["plain"].replace("Net()", "WithLoss(net)"))
    assert (report_of(cli, "scan")["findings"][0]["module"], cli("tune").exit_code) == ("0", 0)
    assert json.loads(Path("precision_map.json").read_text())["modules"]["0"] == "fp32"
    assert math.isfinite(float(cli("run", "--map", "precision_map.json", "train.py").stdout.split()[-1]))


def test_catch_moves_the_module_that_fails_inside_a_replica(cli, write):
    write(1e4)
    assert cli("run", "--catch", "--save-map", "map.json", "train.py").exit_code == 0
    assert json.loads(Path("map.json").read_text())["modules"]["first"] == "fp32"
