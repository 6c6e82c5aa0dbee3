"""With an empty map, a healthy script cannot tell `run` from `python`. Both sides have the same emulation of CUDA."""

import atexit
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fp16doctor.cli import app
from fp16doctor.emulation.switch import as_on_a_gpu

START = """
import atexit, copy, os, pickle, random, sys, numpy, torch, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
torch.manual_seed({seed}); random.seed({seed}); numpy.random.seed({seed})
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body, self.head = nn.Linear(8, 16), nn.Sequential({body}), nn.Linear(16, 4)
    def forward(self, x):
        return self.head(self.body(self.stem(x)))
model, start = Net().cuda(), 0
optimizer, scaler = torch.optim.{optimizer}, {scaler}
average = copy.deepcopy(model)
def state():
    return {{"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}}
def loss_of(x):
    with torch.autocast("cuda"):
        return F.cross_entropy({call}, x[:, :4].argmax(1)) * {gain}
for step in range({steps}):
    for _ in range({accumulation}):
        x = torch.randn(16, 8, device="cuda") + random.random() * numpy.random.rand()
        scaler.scale(loss := loss_of(x)).backward()
    {clip}
    scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
    print(step, loss.item(), scaler.get_scale())
"""
LAYERS = [
    "nn.BatchNorm1d(16)",
    "nn.LayerNorm(16)",
    "nn.Dropout(0.2)",
    "nn.GELU()",
    "nn.Linear(16, 16)",
    "nn.ReLU(True)",
]
CHOICES = {
    "optimizer": [
        "SGD(model.parameters(), 1e-3, 0.9)",
        "AdamW(model.parameters())",
        "Adam(model.parameters(), fused=True)",
    ],
    "scaler": [
        "torch.amp.GradScaler('cuda')",
        "torch.amp.GradScaler('cuda', 2.0**20, growth_interval=3)",
        "torch.amp.GradScaler('cuda', 1000.0, 1.7, 0.3, 2)",
        "torch.amp.GradScaler('cuda', 0.25)",
        "torch.cuda.amp.GradScaler(128.0)",
    ],
    "call": ["model(x)", "checkpoint(model, x, use_reentrant=False)", "model.head(model.body(model.stem(x)))"],
    "gain": [1, 1, 10],
    "steps": [3, 7, 35],
    "accumulation": [1, 2],
    "clip": ["", "scaler.unscale_(optimizer); print(nn.utils.clip_grad_norm_(model.parameters(), 1.0))"],
}
EACH_STEP = [
    "for one in model.modules(): one.train(type(one) is not nn.BatchNorm1d)",
    "with torch.no_grad(): [a.lerp_(b, 0.1) for a, b in zip(average.parameters(), model.parameters())]",
    "with torch.no_grad(), torch.autocast('cuda'): print(average.eval()(x).sum().item())",
    "with torch.inference_mode(): print(model.eval()(x).sum().item()); model.train()",
    "torch.save(state(), f'step{step % 2}.pt')",
    "scaler.load_state_dict(scaler.state_dict())",
    "print(copy.deepcopy(model)(x).sum().item())",
    "if step == 1: spare = nn.Linear(2, 2).cuda(); torch.optim.SGD(spare.parameters())",
    "print([len(one._forward_hooks) + len(one._forward_pre_hooks) for one in model.modules()])",
]
AT_THE_END = [
    "print(type(scaler), [type(one) is getattr(nn, type(one).__name__, Net) for one in model.modules()])",
    "print(__name__, sys.argv, sys.modules['__main__'].Net is Net, os.path.basename(__file__))",
    "print(torch.rand(1), random.random(), numpy.random.rand())",
    "torch.save(model, 'whole.pt')",
    "pickle.dump(scaler, open('scaler.pkl', 'wb'))",
    "torch.save(state(), 'last.pt')",
    "print(torch.jit.script(model.eval()).code)",
    "print(torch.jit.trace(model.eval(), x).code)",
    "print(torch.export.export(model.eval(), (x,)).graph)",
    "print(torch.fx.symbolic_trace(model.eval()).code)",
    "os.mkdir('out'); os.chdir('out'); atexit.register(lambda: torch.save(model, 'at_exit.pt'))",
]
ENDINGS = ["", "", "sys.exit(5)", "sys.exit('enough')"]


def drawn(seed):
    draw = random.Random(seed)
    parts = {name: draw.choice(options) for name, options in CHOICES.items()}
    body = ", ".join(draw.sample(LAYERS, draw.randint(1, 4)))
    lines = [f"    {line}" for line in draw.sample(EACH_STEP, 3)] + draw.sample(AT_THE_END, 4) + [draw.choice(ENDINGS)]
    return START.format(seed=seed, body=body, **parts) + "\n".join(lines)


def as_python():
    sys.argv = ["train.py"]
    with as_on_a_gpu(None):
        main = sys.modules["__main__"] = type(sys)("__main__")
        main.__file__ = "train.py"
        exec(compile(Path("train.py").read_text(), os.path.abspath("train.py"), "exec"), vars(main))  # noqa: PTH100


def in_a_fork(source, work):
    """The exit status, the output and the files. A fork saves importing torch."""

    def child():
        os.chdir("work")
        atexit._clear()
        with Path("stdout").open("w") as sys.stdout:
            try:
                work()
            finally:
                atexit._run_exitfuncs()

    Path("work").mkdir()
    Path("work/train.py").write_text(source)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    files = {str(path): path.read_bytes() for path in Path("work").rglob("*") if path.is_file()}
    shutil.rmtree("work")
    return process.exitcode, files


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(one, marks=pytest.mark.long) for one in range(6, 60))])
def test_a_drawn_script_gives_the_same_status_output_and_files(seed):
    __import__("torch._dynamo")
    source, options = drawn(seed), [["--catch"], ["--catch"], []][seed % 3]
    wanted = in_a_fork(source, as_python)
    assert b"\n2 " in wanted[1]["work/stdout"]
    got = in_a_fork(source, lambda: app(["run", *options, "train.py"]))
    assert got[1]["work/stdout"].decode() == wanted[1]["work/stdout"].decode(), source
    assert (got[0], sorted(got[1])) == (wanted[0], sorted(wanted[1]))
    assert [name for name in got[1] if got[1][name] != wanted[1][name]] == [], source


RAISES = """
import atexit, os, signal, torch
atexit.register(print, "at exit")
class Net(torch.nn.Linear):
    def forward(self, x):
        {}
with torch.autocast("cpu", torch.float16):
    Net(2, 2)(torch.ones(2))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    ["raise ValueError('\\t[b]bad[/b]')", "signal.raise_signal(signal.SIGINT)", "os.kill(os.getpid(), signal.SIGTERM)"],
    ids=["an exception", "Ctrl-C", "SIGTERM"],
)
def test_a_script_ends_as_it_does_under_python(command, line):
    Path("train.py").write_text(RAISES.format(line))
    wanted = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, check=False)
    got = command("run", "--catch", "train.py")
    assert wanted.returncode in (1, -signal.SIGINT, -signal.SIGTERM)
    assert (got.returncode, got.stdout, got.stderr) == (wanted.returncode, wanted.stdout, wanted.stderr)
