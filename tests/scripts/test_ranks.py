"""A script that runs as several processes gets one report and one map, and every rank runs under that."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.scripts.test_real_run import faults

pytestmark = pytest.mark.slow

SCRIPT = """
import os, signal, sys, torch, torch.distributed as dist, torch.distributed.nn.functional as collective
from torch import nn

def main(rank):
    if "MASTER_PORT" in os.environ:
        dist.init_process_group("nccl")
    else:
        dist.init_process_group("nccl", init_method=f"file://{{os.getcwd()}}/meeting", rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = nn.ModuleDict({{name: nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for name in "abc"}})
    class Net(nn.ModuleDict):
        def forward(self, a, b):
            return self.c(self.a(a) + self.b(b))
    net = Net(layers).cuda()
    model = {wrap}
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler(init_scale=64.0)
    torch.manual_seed(rank)
    for step in range({steps}):
        a, b = torch.randn(2, 8, 16).cuda()
        {before}
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            out = model(a, b)
            loss = {loss}
        {between}
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        dist.all_reduce(logged := loss.detach().clone())
    open(f"rank{{rank}}", "w").write(f"{{logged.item()}} {{scaler.get_scale()}}")
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    {start}
"""
HEALTHY = {
    "wrap": "nn.parallel.DistributedDataParallel(net, device_ids=[rank])",
    "steps": 12,
    "before": "",
    "loss": "out[:, 0].square().mean()",
    "between": "",
}
STARTS = {
    "spawn": "torch.multiprocessing.spawn(main, nprocs=2)",
    "fork": "torch.multiprocessing.start_processes(main, nprocs=2, start_method='fork')",
    "torchrun": "main(int(os.environ['RANK']))",
    "its own torchrun": """if 'RANK' in os.environ: main(int(os.environ['RANK']))
    else: sys.exit(__import__('subprocess').call([sys.executable, *{}, __file__]))""",
}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0"]
ACCELERATE = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port=0"]
# Each rank overflows in a layer of its own.
LOUD = "a, b = (a * 1e5, b) if rank else (a, b * 1e5)"


def write(start, **changes):
    Path("train.py").write_text(SCRIPT.format(**HEALTHY | changes, start=STARTS[start].format(TORCHRUN)))


def doctor(start, *arguments):
    launcher = {"torchrun": TORCHRUN, "accelerate": ACCELERATE}.get(start, [])
    words = [sys.executable, *launcher, "-m", "fp16doctor", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=280, check=False)


def scan(start, *options):
    done = doctor(start, "scan", "--steps", 2, "--json", "report.json", *options, "train.py")
    assert Path("report.json").exists(), done.stdout + done.stderr
    assert done.stdout.count("Next:") == 1
    return json.loads(Path("report.json").read_text()) | {"output": done.stdout, "status": done.returncode}


def long(*values):
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


@pytest.mark.parametrize("start", ["torchrun", *long("spawn", "fork", "its own torchrun")])
def test_each_ranks_own_fault_is_found_and_one_map_cures_all(start):
    write(start, before=LOUD)
    report = scan(start)
    errors = {one["module"]: one["values"]["ranks"] for one in report["findings"] if one["severity"] == "error"}
    assert (report["verdict"], report["status"], report["run"]["ranks"]) == ("broken", 1, 2)
    assert errors == {"a.0": [1], "b.0": [0]}
    # It knows from the scan how many ranks to start.
    tuned = doctor(None, "tune")
    assert tuned.returncode == 0, tuned.stdout + tuned.stderr
    assert ("torchrun --nproc-per-node 2 -m fp16doctor run" in tuned.stdout) == (start == "torchrun")
    assert not Path("rank0").exists()
    done = doctor(start, "run", "--map", "precision_map.json", "train.py")
    assert done.returncode == 0, done.stderr
    assert Path("rank0").read_text() == Path("rank1").read_text()
    assert float(Path("rank1").read_text().split()[0]) < 10


@pytest.mark.parametrize("start", ["spawn", *long("torchrun", "fork")])
def test_healthy_ranks_are_compared_with_fp32_and_are_safe(start):
    write(start)
    report = scan(start)
    assert (report["verdict"], report["status"], 0 < report["gradient_error"] < 0.05) == ("safe", 0, True)


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        {"loss": "(out @ torch.cat(collective.all_gather(out)).T).logsumexp(1).mean()"},
        {
            "loss": "0; both = [out * 0 for _ in range(2)]; both = [one.detach() for one in both]; "
            "dist.all_gather(both, out.detach()); loss = (out @ torch.cat(both).T).logsumexp(1).mean()"
        },
        {"steps": 1},
        {"wrap": "net", "between": "dist.barrier()"},
    ],
    ids=["gathered with gradients", "gathered without", "ends by itself", "no DDP"],
)
def test_ranks_that_exchange_values_in_other_ways_are_safe_too(changes):
    write("fork", **changes)
    report = scan("fork")
    assert (report["verdict"], faults(report), report["gradient_error"] < 0.05) == ("safe", [], True)


@pytest.mark.parametrize("start", ["fork", *long("torchrun")])
def test_a_rank_that_raises_ends_the_others_promptly(start):
    write(start, between="assert (rank, step) != (1, 1), 'bad row'", steps=10**9)
    started = time.monotonic()
    report = scan(start)
    # Rank 0 would wait for half an hour.
    assert (report["status"], faults(report)[0][0], time.monotonic() - started < 200) == (1, "LP011", True)
    assert any("Rank 0 was still waiting" in one for one in report["run"]["caveats"])


@pytest.mark.long
def test_a_rank_that_is_killed_gives_no_verdict():
    write("torchrun", between="if (rank, step) == (1, 1): os.kill(os.getpid(), signal.SIGKILL)")
    done = doctor("torchrun", "scan", "train.py")
    assert (done.returncode, done.stdout, "Rank 1 was ended" in done.stderr) == (1, "", True), done.stderr


@pytest.mark.long
def test_a_late_fault_on_one_rank_is_stored_and_cured():
    write("fork", before="a = a * (1e5 if (rank, step) == (1, 40) else 1)", steps=10**9)
    report = scan("fork", "--until-fault")
    assert [(one["module"], one["step"]) for one in report["findings"] if one["severity"] == "error"] == [("a.0", 40)]
    assert doctor(None, "tune").returncode == 0
    assert "a" in {name.split(".")[0] for name in json.loads(Path("precision_map.json").read_text())["modules"]}


@pytest.mark.long
def test_watch_names_a_fault_on_the_second_rank():
    write("torchrun", before="a = a * (1e5 if rank else 1)")
    done = doctor("torchrun", "watch", "--steps", 3, "--json", "report.json", "train.py")
    first = json.loads(Path("report.json").read_text())["findings"][0]
    assert (done.returncode, first["module"], first["values"]["ranks"]) == (1, "a.0", [1])


@pytest.mark.long
def test_sharded_weights_are_watched_and_not_compared():
    write("fork", wrap="__import__('torch.distributed.fsdp').distributed.fsdp.fully_shard(net)")
    report = scan("fork")
    assert (report["verdict"], faults(report)[0][0], "sharded" in report["output"]) == ("at-risk", "RF005", True)


@pytest.mark.long
def test_catch_on_spawned_ranks_saves_one_map():
    write("spawn", before="a = a * (1e5 if rank else 1)")
    done = doctor("spawn", "run", "--catch", "--save-map", "map.json", "train.py")
    assert done.returncode == 0, done.stderr
    assert "a" in {name.split(".")[0] for name in json.loads(Path("map.json").read_text())["modules"]}


def test_ranks_on_several_machines_are_refused(cli, monkeypatch):
    for name, value in {"LOCAL_RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    result = cli("scan", "train.py")
    assert (result.exit_code, "--nnodes 1" in result.stderr) == (2, True)


LIGHTNING = """
import lightning as L, torch
from torch import nn
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4)
    def training_step(self, batch):
        hidden = self.first(batch[0] * ({gain} if self.global_rank else 1))
        loss = nn.functional.cross_entropy(self.head(self.norm(hidden)), batch[1])
        self.log("loss", loss, sync_dist=True)
        open(f"rank{{self.global_rank}}", "w").write(f"{{hidden.dtype}} {{loss.isfinite().item()}}")
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
if __name__ == "__main__":
    torch.manual_seed(0)
    data = torch.utils.data.DataLoader(list(zip(torch.randn(256, 16), torch.randint(4, (256,)))), 8)
    fp16 = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))
    L.Trainer(accelerator="cpu", devices=2, strategy="{strategy}", plugins=[fp16], max_epochs=1).fit(Net(), data)
"""
TRAINER = """
import torch
from torch import nn
from transformers import Trainer, TrainingArguments
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4)
    def forward(self, x, labels):
        hidden = self.first(x * ({gain} if arguments.process_index else 1))
        loss = nn.functional.cross_entropy(self.head(self.norm(hidden)), labels)
        open(f"rank{{arguments.process_index}}", "w").write(f"{{hidden.dtype}} {{loss.isfinite().item()}}")
        return {{"loss": loss}}
arguments = TrainingArguments("out", num_train_epochs=1, fp16=True, report_to=[], save_strategy="no")
torch.manual_seed(0)
Trainer(Net(), arguments, train_dataset=[{{"x": x, "labels": 1}} for x in torch.randn(256, 16)]).train()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "strategy", "start"),
    [(LIGHTNING, "ddp", None), (LIGHTNING, "ddp_spawn", None), (TRAINER, "", "accelerate")],
    ids=["Lightning's DDP", "Lightning's spawn", "Trainer under accelerate launch"],
)
def test_a_trainers_ranks_are_safe_when_healthy_and_cured_when_one_overflows(source, strategy, start):
    Path("train.py").write_text(source.format(gain=1, strategy=strategy))
    report = scan(start)
    assert (report["verdict"], report["run"]["ranks"], report["gradient_error"] > 0) == ("safe", 2, True)
    Path("train.py").write_text(source.format(gain=1e5, strategy=strategy))
    first = scan(start)["findings"][0]
    assert (first["module"], first["values"]["ranks"]) == ("first", [1])
    tuned = doctor(None, "tune")
    assert tuned.returncode == 0, tuned.stdout + tuned.stderr
    done = doctor(start, "run", "--map", "precision_map.json", "train.py")
    assert done.returncode == 0, done.stderr
    assert Path("rank0").read_text() == Path("rank1").read_text() == "torch.float32 True"


FP32_SCRIPT = """
import os, torch, torch.distributed as dist
from torch import nn
def main(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
    torch.manual_seed(0)
    net, own, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(16, 8)
    model, sums = nn.parallel.DistributedDataParallel(net), []
    optimizer = torch.optim.SGD([*net.parameters(), *own.parameters()], 0.01)
    def step(gain=1, own_gain=0):
        optimizer.zero_grad()
        (model(x + rank).square().mean() * gain + own(x).square().mean() * own_gain).backward()
        optimizer.step()
    # One rank overflows after the other has run out of batches.
    with model.join():
        for gain in [1, 1, 1e3][: 2 + rank]:
            step(gain)
    step()
    sums.append(net.weight.sum().item())
    # One rank draws a saliency map.
    if rank:
        net(picture := x.clone().requires_grad_()).sum().backward()
        torch.testing.assert_close(picture.grad[0], net.weight.sum(0), rtol=0.01, atol=0.01)
    # On one rank, a model that DDP does not hold needs a lower scale.
    for _ in range(8):
        step(own_gain=20 * rank)
    sums.append(net.weight.sum().item())
    assert not rank or own.weight.grad.any()
    open(f"rank{rank}", "w").write(str(sums))
    dist.destroy_process_group()
if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def test_under_amp_the_ranks_weights_stay_equal_whatever_one_of_them_does_alone():
    Path("train.py").write_text(FP32_SCRIPT)
    done = doctor(None, "run", "--amp", "train.py")
    assert done.returncode == 0, done.stderr
    assert Path("rank0").read_text() == Path("rank1").read_text()
