"""What a capture can follow, and that it refuses the rest."""

import copy
import cProfile
import functools
import json
import pstats
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp16doctor
from tests import zoo


def captured(model, step, count=3):
    optimizer = torch.optim.AdamW(model.parameters())
    with fp16doctor.capture(count) as steps:
        for batch in zoo.data():
            optimizer.zero_grad()
            step(*batch).backward()
            optimizer.step()
    return steps


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class WithExtra(nn.Sequential):
    def forward(self, x):
        self.extra = self[0](x).square().mean()
        return super().forward(x)


def written_in_place(model, x, label):
    table = torch.zeros(2, 32, 8)
    table[0] = model(x)
    table[1].copy_(model(-x)).mul_(2)
    total = table.square().mean()
    total += F.cross_entropy(table[0], label)
    return total


def through_a_hook(model, x, label):
    features = []
    with model[2].register_forward_hook(lambda module, args, output: features.append(output)):
        logits = model(x)
    return F.cross_entropy(logits, label) + features[0].square().mean()


def with_a_penalty(model, x, label):
    x.requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().sum() + sum(weight.square().sum() for weight in model.parameters())


def with_flipped_labels(model, x, label):
    logits = model(x)
    label ^= 1
    return F.cross_entropy(logits, label)


STEPS = {
    "in place": written_in_place,
    "bitwise in place": with_flipped_labels,
    "hook": through_a_hook,
    "penalty": with_a_penalty,
    "custom function": lambda model, x, label: F.cross_entropy(Reversed.apply(model(x)), label),
    "attribute": lambda model, x, label: F.cross_entropy(model(x), label) + model.extra,
    "item and numpy": lambda model, x, label: model(x).square().sum() / model(x).detach().numpy().std().item(),
    "random": lambda model, x, label: F.dropout(model(x) + torch.randn(8)).square().mean(),
    "parts": lambda model, x, label: model[4](model[2](model[0](x).relu())).square().mean(),
    "checkpoint": lambda model, x, label: checkpoint(model, x.requires_grad_(), use_reentrant=True).square().mean(),
    "criterion": lambda model, x, label: nn.CrossEntropyLoss(label_smoothing=0.1)(model(x), label),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_captured_under_the_models_own_names_and_leaves_it_unchanged(name):
    model = WithExtra(*zoo.mlp())
    before = copy.deepcopy(model.state_dict())
    report = fp16doctor.scan(captured(model, lambda x, label: STEPS[name](model, x, label)), steps=3)
    assert (report.verdict, report.run.steps) == ("safe", 3)
    assert [module.name for module in report.modules] == ["", "0", "1", "2", "3", "4"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_gradient_hook_is_replayed_only_if_it_changes_the_gradient():
    model, seen = zoo.mlp(), []

    def step(x, label):
        logits = model(x)
        logits.register_hook(seen.append)
        logits.register_hook(lambda gradient: gradient * 2)
        return F.cross_entropy(logits, label)

    assert fp16doctor.scan(captured(model, step, 3), steps=3).verdict == "safe"
    assert len(seen) == 3


def test_a_carried_state_is_data_from_one_step_to_the_next():
    model, state = nn.GRUCell(32, 8), [torch.zeros(32, 8)]
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))

    def step(x, label):
        state[0] = model(x, state[0].detach())
        return F.cross_entropy(state[0], label)

    assert len(captured(model, step, 6)) == 6
    # Once by the loop, and once by the check.
    assert len(calls) == 12


@pytest.mark.parametrize(("inside", "verdict"), [(True, "safe"), (False, "broken")])
def test_code_after_the_autocast_block_stays_outside_and_a_dtype_follows_its_tensor(inside, verdict):
    model = zoo.mlp()

    def step(x, label):
        with torch.autocast("cpu", torch.float16):
            p = model(x).sigmoid()
        with torch.autocast("cpu", torch.float16, inside):
            weights = torch.full((32, 8), 1000.0).to(p.dtype)
            return (p * weights).sum() / 1e5

    assert fp16doctor.scan(captured(model, step), steps=3).verdict == verdict


def test_a_gradient_that_the_tape_does_not_reproduce_is_refused():
    model = zoo.mlp()

    def step(x, label):
        logits = model(x)
        logits.grad_fn.register_prehook(lambda given: (given[0] * 2,))
        return F.cross_entropy(logits, label)

    with pytest.raises(fp16doctor.InputError, match="gradients that are 50% from the script's"):
        fp16doctor.scan(captured(model, step))


LATE = """
import sys, torch
from tests import zoo
model = zoo.loud_net(gain=1.0)
optimizer = torch.optim.Adam(model.parameters())
for step, batch in enumerate(zoo.data(40)):
    model[0].gain = float(sys.argv[2]) if step >= 20 else 1.0
    for part in range(2):
        zoo.classify(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_skip_reaches_a_late_fault_and_a_bare_tune_recalls_it(cli):
    Path("train.py").write_text(LATE)
    early = cli("scan", "train.py", "--", "--gain", 600)
    assert (early.exit_code, early.stdout.split("Next:")[1].split()[-7:-3]) == (
        0,
        ["fp16doctor", "run", "--amp", "--catch"],
    )
    assert cli("scan", "--skip", 20, "train.py", "--", "--gain", 600).exit_code == 1
    tuned = cli("tune")
    assert json.loads(Path("precision_map.json").read_text())["modules"]["0"] == "fp32"
    assert "fp16doctor run --amp --map precision_map.json --catch train.py --gain 600" in tuned.stdout


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("print('nothing')", [], "Name a training script, or a model file"),
        ("import argparse; argparse.ArgumentParser().parse_args()", ["--", "--no"], "raised SystemExit"),
        (LATE, ["--skip", 50, "--", "--gain", 1], "ended after 40 steps"),
        ("", ["-m"], "There is no module train.py"),
    ],
    ids=["no model", "bad arguments", "skip", "module"],
)
def test_a_script_that_gives_no_step_is_bad_input(cli, source, arguments, message):
    Path("train.py").write_text(source)
    result = cli("scan", "train.py", *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_schedule_is_left_where_it_was():
    model = zoo.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with fp16doctor.capture(3):
        for batch in zoo.data():
            zoo.classify(model, batch).backward()
            optimizer.step()
            schedule.step()
    assert (schedule.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 1.0)


ENDLESS = """
import torch
from tests import zoo
def main(rank):
    torch.cuda.set_device(rank)
    model, scaler = zoo.loud_net(gain=1.0).to(rank), torch.amp.GradScaler("cuda", 64.0)
    optimizer = torch.optim.SGD(model.parameters())
    for batch in zoo.data():
        assert batch[0].cuda().is_cuda
        with torch.autocast("cuda"), torch.cuda.nvtx.range("forward"):
            logits = model(batch[0])
        {}
        scaler.step(optimizer)
        scaler.update()
if __name__ == "__main__":
    main(0)
"""
BACKWARD = "scaler.scale(logits.float().mean()).backward()"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (BACKWARD, None),
        ("assert logits.dtype == torch.float16; " + BACKWARD, None),
        (
            "(model[-1].bias.grad,) = torch.autograd.grad(scaler.scale(logits.mean()), model[-1].bias)",
            "no call of backward",
        ),
    ],
    ids=["plain", "asserts FP16", "no backward"],
)
def test_an_endless_script_is_compared_or_else_only_watched_with_the_reason(cli, line, reason):
    Path("train.py").write_text(ENDLESS.format(line))
    assert cli("scan", "train.py", "--steps", 2, "--device", "cpu", "--json", "report.json").exit_code == 0
    report = json.loads(Path("report.json").read_text())
    assert (report["verdict"], report["run"]["steps"]) == ("at-risk" if reason else "safe", 2)
    assert reason is None or reason in report["run"]["caveats"][-1]


def test_copying_a_model_takes_work_in_proportion_to_its_size():
    def calls(layers):
        model, profile = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(layers))), cProfile.Profile()
        with fp16doctor.capture():
            profile.runcall(copy.deepcopy, model)
        return pstats.Stats(profile).total_calls

    assert calls(32) < 5 * calls(8)


def test_a_long_loss_keeps_little_for_each_op():
    def long_loss(x, label):
        return functools.reduce(lambda y, _: y.neg(), range(300), model(x[:1])).sum()

    model = zoo.mlp()
    captured(model, long_loss, 1)
    tracemalloc.start()
    steps = captured(model, long_loss, 1)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(steps), kept / 300 < 8000) == (1, True)


@pytest.mark.parametrize(("last_line", "said"), [("import os; os._exit(0)", "os._exit(0)"), ("1 / 0", "ZeroDivision")])
def test_the_steps_of_a_script_that_is_cut_short_are_judged_but_never_safe(cli, last_line, said):
    Path("train.py").write_text(LATE.replace("data(40)", "data(1)") + last_line)
    result = cli("scan", "train.py", "--json", "report.json", "--format", "github", "--", "--gain", 1)
    report = json.loads(Path("report.json").read_text())
    assert (result.exit_code, report["verdict"], report["run"]["steps"]) == (1, "at-risk", 2)
    assert said in report["findings"][0]["message"]
    assert "::notice title=fp16doctor::The loop ended after 2 of 8 steps." in result.stdout


class Normalising(torch.optim.Optimizer):
    """Written by hand, with no check for a missing gradient."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= weight.grad / weight.grad.norm()


def test_an_optimizer_that_is_written_by_hand_is_held_still_too():
    model = zoo.mlp()
    optimizer = Normalising(model.parameters(), {})
    with fp16doctor.capture(3):
        for batch in zoo.data():
            zoo.classify(model, batch).backward()
            optimizer.step()
    torch.testing.assert_close(optimizer.param_groups[0]["params"], list(zoo.mlp().parameters()), rtol=0, atol=0)


def test_fp16_weights_that_no_loss_reaches_are_not_taken_for_trainable():
    def step(x, label):
        with torch.autocast("cpu", torch.float16):
            with torch.no_grad():
                target = teacher(x)
            return F.mse_loss(model(x), 2 * target)

    model, teacher = zoo.mlp(), zoo.mlp().half()
    assert fp16doctor.scan(captured(model, step), steps=3).verdict == "safe"


def test_an_autocast_that_takes_its_device_from_a_tensor_is_for_fp16():
    def step(x, label):
        with torch.autocast(model[0].weight.device.type):
            logits = model(x)
        return (logits * 1e3).square().sum() / 1e6

    model = zoo.mlp()
    assert fp16doctor.scan(captured(model, step), steps=3).verdict == "broken"


def test_the_report_says_which_layers_got_no_gradient():
    model = zoo.mlp()
    model[4].weight.data.zero_()
    report = fp16doctor.scan(captured(model, lambda *batch: zoo.classify(model, batch)), steps=3)
    assert report.run.caveats[-1].startswith("No gradient reached 0 and 1 other layer")


PROVED = """
import torch
from tests import zoo
model, scaler = zoo.loud_net(), torch.amp.GradScaler("cpu")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x, label in zoo.data():
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        out = model(x)
        loss = torch.nn.functional.cross_entropy(out, label)
        {}
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("", "fp16"),
        ("model.eval(); [model(x) for _ in range(3)]; model.train()", "fp16"),
        ("loss = loss * ((out * 1e3) * (out * 1e3)).max().item() / 1e6", "fp32"),
        ("if out.dtype == torch.float16: raise ValueError('no')", "fp32"),
        ("loss = loss * (out.half() * 1e6).max().item()", "OV005 at train.py:11 in step 0"),
        ("if scaler.get_scale() > 1: raise ValueError('no')", "ValueError: no"),
    ],
)
def test_tune_writes_a_map_only_if_the_script_itself_runs_under_it(cli, line, outcome):
    Path("train.py").write_text(PROVED.format(line))
    result, tuning = cli("tune", "train.py", "--steps", 2, "--json", "t.json"), json.loads(Path("t.json").read_text())
    if outcome in ("fp16", "fp32"):
        assert (result.exit_code, tuning["map"]["loss"], tuning["steps_run"]) == (0, outcome, 4)
    else:
        assert (result.exit_code, Path("precision_map.json").exists(), outcome in tuning["failure"]) == (1, False, True)


def test_an_exception_that_only_the_fp32_recording_causes_is_not_put_down_to_the_script(cli):
    store = "scaler.update(); table[label[:1]] = out[:1].detach().half()"
    Path("train.py").write_text(
        "import torch\ntable = torch.zeros(8, 8).half()"
        + PROVED.format("").replace("scaler.update()", store).replace("loud_net", "mlp")
    )
    assert cli("scan", "train.py", "--steps", 2).stdout.startswith("safe")
    assert "it is recorded in FP32" in cli("tune").stderr
