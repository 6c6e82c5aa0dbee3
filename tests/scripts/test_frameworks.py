"""Unedited scripts through scan, tune and run, each in a process of its own."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.zoo import ROOT, Loud

LIGHTNING = """
import lightning, torch
from tests import zoo
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = zoo.loud_net()
    def training_step(self, batch):
        self.last = zoo.classify(self.net, batch)
        return self.last
    def validation_step(self, batch):
        self.log("validation", zoo.classify(self.net, batch))
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
task = Task()
trainer = lightning.Trainer(accelerator="gpu", devices=1, precision="16-mixed", max_epochs=1, logger=False)
trainer.fit(task, *(torch.utils.data.DataLoader(list(zoo.data(size)), batch_size=None) for size in (20, 2)))
print("finite", bool(task.last.isfinite() and trainer.callback_metrics["validation"].isfinite()))
"""
TRAINER = """
import math, torch, transformers
from tests.zoo import loud_llama
class Smoothed(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        output = model(inputs["input_ids"])
        loss = torch.nn.functional.cross_entropy(output.logits.mT, inputs["labels"], label_smoothing=0.1)
        return (loss, output) if return_outputs else loss
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (64, 9))]
options = transformers.TrainingArguments(
    "run", fp16=True, max_steps=6,
    gradient_accumulation_steps=2, per_device_train_batch_size=4, dataloader_num_workers=1
)
trainer = Smoothed(loud_llama(), options, train_dataset=rows, eval_dataset=rows[:4])
trainer.train()
print("finite", math.isfinite(trainer.evaluate()["eval_loss"]))
"""
GAN = """
import copy, hydra, torch
from torch import nn
from tests import zoo
class Generator(nn.Linear):
    pass
@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    generator, critic = Generator(8, 32).to(device), zoo.loud_net(config.gain).to(device)
    average = copy.deepcopy(critic)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
    scaler = torch.amp.GradScaler(enabled=device.type == "cuda")
    for real, _ in zoo.data(10):
        with torch.autocast(device.type, torch.float16):
            fake = generator(torch.randn(32, 8, device=device))
            loss = (critic(fake.detach()).float() - critic(real.to(device)).float()).mean()
        optimizers[0].zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizers[0])
        critic.requires_grad_(False)
        with torch.autocast(device.type, torch.float16):
            loss = critic(fake).float().square().mean()
        optimizers[1].zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizers[1])
        scaler.update()
        critic.requires_grad_(True)
    with torch.no_grad(), torch.autocast(device.type, torch.float16):
        print("finite", bool(loss.isfinite() and average.eval()(real).isfinite().all()))
    torch.save([critic, scaler, scaler.state_dict()], "whole.pt")
main()
"""
TWO_RANKS = """
import os, sys, torch, torch.distributed as dist
from tests import zoo
dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
model = torch.nn.parallel.DistributedDataParallel(zoo.loud_net(gain=1.0).to(rank), device_ids=[rank])
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(init_scale=64.0)
for step, (x, label) in enumerate(zoo.data(8, rank)):
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = zoo.classify(model, (x * (600 if rank and step > 2 else 1), label))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
open(f"rank{rank}", "w").write(f"{scaler.get_scale()} {bool(loss.isfinite())} {model.module[1].weight.sum().item()}")
dist.barrier()
os._exit(0)
"""
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def python(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize(
    ("source", "arguments", "cured"),
    [(LIGHTNING, [], "net.0"), (TRAINER, [], "model.layers.1.mlp.down_proj"), (GAN, ["gain=600"], "Sequential.0")],
    ids=["lightning", "trainer", "gan"],
)
@pytest.mark.slow
def test_tune_makes_a_map_and_run_trains_and_evaluates_under_it(source, arguments, cured):
    Path("project").mkdir()
    Path("project/train.py").write_text(source)
    Path("project/config.yaml").write_text("gain: 1")
    python("-m", "fp16doctor", "tune", "--steps", "2", "-m", "project.train", "--", *arguments)
    assert json.loads(Path("precision_map.json").read_text())["modules"][cured] == "fp32"
    assert "finite True" in python(
        "-m", "fp16doctor", "run", "--map", "precision_map.json", "-m", "project.train", *arguments
    )


@pytest.mark.slow
def test_catch_alone_cures_a_gan_and_its_checkpoint_names_nothing_of_ours():
    Path("train.py").write_text(GAN)
    Path("config.yaml").write_text("gain: 600")
    assert "finite True" in python("-m", "fp16doctor", "run", "--catch", "--save-map", "map.json", "train.py")
    assert json.loads(Path("map.json").read_text())["modules"]["Sequential.0"] == "fp32"
    assert b"fp16doctor." not in zipfile.ZipFile("whole.pt").read("whole/data.pkl")
    model, scaler, state = torch.load("whole.pt", weights_only=False)
    torch.amp.GradScaler("cpu").load_state_dict(state)
    assert (type(model[0]), type(scaler), scaler.get_scale()) == (Loud, torch.amp.GradScaler, state["scale"])


@pytest.mark.slow
def test_under_torchrun_both_ranks_are_cured_and_agree():
    Path("train.py").write_text(TWO_RANKS)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    python(
        *launch,
        "--rdzv-endpoint=127.0.0.1:0",
        "-m",
        "fp16doctor",
        "run",
        "--catch",
        "--save-map",
        "map.json",
        "train.py",
    )
    assert Path("rank0").read_text() == Path("rank1").read_text()
    assert Path("rank1").read_text().startswith("64.0 True")
    assert json.loads(Path("map.json").read_text())["modules"]["0"] == "fp32"


PLAIN = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4))
scaler = torch.amp.GradScaler()
with torch.autocast("cuda", enabled=sys.argv[1] == "fp16"):
    loss = model(torch.ones(1, 4)).sum()
scaler.scale(loss).backward()
torch.optim.SGD(model.parameters()).step()
print("trained")
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("given", "argument", "status", "said"),
    [
        ({}, "fp16", 7, "trained"),
        ({}, "fp32", 2, "Pass --amp"),
        ({"modules": {"1": "fp32"}}, "fp16", 2, "matches no module"),
        ({"mode": "master"}, "fp16", 2, "precision.prepare()"),
    ],
)
def test_run_passes_on_output_and_status_or_says_what_is_missing(cli, given, argument, status, said):
    Path("train.py").write_text(PLAIN)
    Path("map.json").write_text(json.dumps({"schema": 1} | given))
    result = cli("run", "--map", "map.json", "train.py", argument)
    assert (result.exit_code, said in result.output) == (status, True)


NO_SYNC = """
import contextlib, os, torch, torch.distributed as dist
from tests import zoo
dist.init_process_group("gloo")
rank, model = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(zoo.mlp())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step, batch in enumerate(zoo.data(8, rank)):
    with contextlib.nullcontext() if step % 2 else model.no_sync():
        (zoo.classify(model, batch) * (1e4 if (rank, step) == (1, 2) else 1)).backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
    if (rank, step) == (0, 3):
        # A saliency map for the log, which overflows.
        (model.module(batch[0].requires_grad_()).sum() * 1e4).backward(inputs=batch[0])
open(f"rank{rank}", "w").write(str(model.module[0].weight.sum().item()))
dist.barrier()
"""


@pytest.mark.slow
def test_under_amp_an_overflow_on_one_rank_between_syncs_keeps_the_ranks_equal():
    Path("train.py").write_text(NO_SYNC)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    python(*launch, "--rdzv-endpoint=127.0.0.1:0", "-m", "fp16doctor", "run", "--amp", "train.py")
    assert float(Path("rank0").read_text()) == float(Path("rank1").read_text())
