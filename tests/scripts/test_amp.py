"""`run --amp` trains a script that has no AMP in FP16, and the script sees what it saw in FP32."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from fp16doctor.listeners.amp.fitting import Trials
from tests import zoo

# Its gradients flush to zero in FP16 unless the loss is scaled.
SCRIPT = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from tests import zoo
model, seen, dtypes, TINY = zoo.mlp(), [], set(), 1e-7
model[0].register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
optimizer, off = torch.optim.SGD(model.parameters(), 0.1 / TINY), torch.amp.GradScaler("cpu", enabled=False)
def loss_of(x, label):
    return zoo.classify(model, (x, label)) * TINY
def descend(weight):
    weight.data -= 0.1 / TINY * weight.grad
def update():
    optimizer.step()
    optimizer.zero_grad()
for step, (x, label) in enumerate(zoo.data(6)):
{}
torch.save([[weight.data for weight in model.parameters()], [one.item() for one in seen], list(dtypes)], "result.pt")
"""
LOOPS = {
    "accumulates and clips": """
    loss_of(x, label).backward()
    if step % 2:
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), TINY))
        update()""",
    "updates by hand": """
    model.zero_grad()
    loss_of(x, label).backward()
    for weight in model.parameters():
        weight.data -= 0.1 / TINY * weight.grad""",
    "has its AMP switched off": """
    with torch.autocast("cpu", torch.float16, enabled=False):
        loss = loss_of(x, label)
    assert not torch.is_autocast_enabled("cpu")
    off.scale(loss).backward()
    off.step(optimizer)
    off.update()
    optimizer.zero_grad()""",
    "asks for bfloat16": """
    with torch.autocast("cpu", torch.bfloat16, enabled=AMP):
        loss = loss_of(x, label)
    loss.backward()
    update()""",
    "has a closure": """
    optimizer.zero_grad()
    optimizer.step(lambda: loss_of(x, label).backward())""",
    "has a penalty, and reads an input's gradient": """
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    (loss_of(x, label) + TINY * slope.square().mean()).backward()
    seen.append(x.grad.norm())
    update()""",
    "uses autograd.grad": """
    for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss_of(x, label), list(model.parameters()))):
        weight.grad = gradient
    update()""",
    "shares its gradients with another model": """
    twin = twin if step else zoo.mlp()
    twin(x)
    loss_of(x, label).backward()
    for weight, other in zip(model.parameters(), twin.parameters()):
        other.grad = weight.grad
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)""",
    "has a hook": """
    with model[4].weight.register_hook(lambda gradient: gradient.clamp(-TINY / 100, TINY / 100)):
        loss_of(x, label).backward()
    seen.append(model[4].weight.grad.max())
    update()""",
    "has a checkpoint": """
    hidden = checkpoint(model[2], model[1](model[0](x)), use_reentrant=True)
    (nn.functional.cross_entropy(model[4](hidden), label) * TINY).backward()
    update()""",
    "checkpoints the whole model": """
    (nn.functional.cross_entropy(checkpoint(model, x, use_reentrant=False), label) * TINY).backward()
    update()""",
    "checkpoints the whole model, reentrantly": """
    (nn.functional.cross_entropy(checkpoint(model, x.requires_grad_(), use_reentrant=True), label) * TINY).backward()
    update()""",
    "steps from a hook": """
    with model[4].weight.register_post_accumulate_grad_hook(descend):
        loss_of(x, label).backward()
    optimizer.zero_grad()""",
    "accumulates sparse gradients": """
    table = table if step else nn.Embedding.from_pretrained(x.clone(), freeze=False, sparse=True)
    loss_of(model[0](table(label))[:, :32], label).backward()
    seen.append(table.weight.grad.to_dense().norm())
    update()""",
    "has a target network, and evaluates with gradients": """
    logits, target = model(x), torch.zeros(32, 8)
    with torch.no_grad():
        target[label > 0] = model(-x)[label > 0]
    (TINY * (logits - target).square().sum(1).mean()).backward()
    update()
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        torch.ones(1)
    model.eval()(x), model.train()
    seen.append((1e3 * x @ (1e3 * x.T)).max())""",
    "keeps the graph of its gradients": """
    loss_of(x, label).backward(create_graph=True)
    slope = model[0].weight.grad
    seen.append(slope.norm())
    (slope.square().sum() / TINY).backward()
    update()""",
    "attacks its input": """
    (slope,) = torch.autograd.grad(loss_of(x.requires_grad_(), label), x)
    seen.append(slope.norm())
    loss_of(x.detach() + slope / TINY, label).backward()
    update()""",
    "draws a saliency map, which overflows at the training scale": """
    calls, (picture := x.clone()).requires_grad = [], True
    picture.register_hook(calls.append)
    model(picture).sum().backward()
    seen += [picture.grad.norm(), model[0].weight.grad.norm(), torch.stack(calls).norm()]
    optimizer.zero_grad()
    loss_of(x, label).backward()
    update()""",
    "draws a saliency map through a custom function": """
    picture = x.clone().requires_grad_()
    checkpoint(model.eval(), picture, use_reentrant=True).sum().backward()
    seen.append(picture.grad.norm())
    model.train().zero_grad()
    loss_of(x, label).backward()
    update()""",
    "weighs one loss by another's gradient": """
    (slope,) = torch.autograd.grad(model(x).sum(), model[4].weight, retain_graph=True)
    seen.append(slope.norm())
    loss_of(x, label).backward()
    update()""",
    "reads gradients inside the model": """
    def clamp(module, of_inputs, of_outputs):
        seen.append(of_outputs[0].norm())
        return (of_inputs[0].clamp(max=TINY / 1000),)
    with model[4].register_full_backward_hook(clamp):
        logits = model(x).float()
    logits.retain_grad()
    (nn.functional.cross_entropy(logits, label) * TINY).backward()
    seen.append(logits.grad.norm())
    update()""",
    "accumulates beside a model that overflows": """
    loss_of(x, label).backward()
    (1e3 * zoo.mlp()(x).sum() if step == 2 else loss_of(x, label)).backward()
    if step == 5:
        update()""",
    "checks a shape, and then works on its data": """
    with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
        checked = model(x)
    seen.append((1e3 * x @ (1e3 * x.T)).max())
    assert (checked @ checked.T).dtype == checked.dtype
    loss_of(x, label).backward()
    update()""",
    "switches its AMP off by asking for float32": """
    with torch.autocast("cuda", torch.float32):
        loss = loss_of(x, label)
    loss.backward()
    update()""",
    "has an FP16 teacher that it never froze": """
    with torch.no_grad():
        teacher = teacher if step else zoo.mlp().half().eval()
        teacher(x.half())
    loss_of(x, label).backward()
    update()""",
    "gives autograd.grad a generator or a dict's values": """
    seen.append(torch.autograd.grad(loss_of(x, label), model.parameters(), create_graph=True)[0].norm())
    weights = dict(model.named_parameters()).values()
    seen.append(torch.autograd.grad(model(x).sum(), inputs=weights, retain_graph=True)[0].norm())
    loss_of(x, label).backward()
    update()""",
    "makes a scaler and never uses it": """
    idle = idle if step else torch.amp.GradScaler("cpu")
    loss_of(x, label).backward()
    update()""",
    "guards its loss, and evaluates": """
    logits = model(x)
    with torch.autocast("cpu", enabled=False):
        wide = logits.float() * 1e4
        (TINY * (wide @ wide.T).mean() / 1e8).backward()
    update()
    with torch.no_grad():
        seen.append((model(x) * 1e6).abs().sum())""",
}


def result():
    weights, seen, dtypes = torch.load("result.pt")
    moved = torch.cat([(now - first).flatten() for now, first in zip(weights, zoo.mlp().parameters(), strict=True)])
    return moved.detach(), seen, dtypes


@pytest.mark.parametrize("loop", LOOPS)
def test_it_follows_fp32_and_sees_true_gradients(cli, loop):
    Path("plain.py").write_text("AMP = False" + SCRIPT.format(LOOPS[loop]))
    Path("train.py").write_text("AMP = True" + SCRIPT.format(LOOPS[loop]))
    runpy.run_path("plain.py")
    wanted, wanted_seen, _ = result()
    assert cli("run", "--amp", "train.py").exit_code == 0
    moved, seen, dtypes = result()
    assert (dtypes, seen) == ([torch.float16], pytest.approx(wanted_seen, rel=0.02, abs=0))
    assert zoo.relative_error(moved, wanted) < 0.02


@pytest.mark.parametrize("loop", ["accumulates and clips", "updates by hand", "has a closure", "uses autograd.grad"])
def test_a_step_that_overflows_changes_no_weight(cli, loop):
    Path("train.py").write_text(SCRIPT.format(LOOPS[loop]).replace("0.1 / TINY)", "0.1 / TINY, weight_decay=1)"))
    Path("map.json").write_text(json.dumps({"schema": 1, "scaler": {"init_scale": 2.0**60}}))
    assert cli("run", "--amp", "--map", "map.json", "train.py").exit_code == 0
    assert not result()[0].any()


def test_catch_cures_a_script_that_has_no_amp(cli):
    source = SCRIPT.format("    seen.append(zoo.classify(model, (x, label)))\n    seen[-1].backward()\n    update()")
    Path("train.py").write_text(source.replace("zoo.mlp()", "zoo.loud_net()").replace("0.1 / TINY", "0.01"))
    assert cli("run", "--amp", "--catch", "--save-map", "map.json", "train.py").exit_code == 0
    losses = torch.tensor(torch.load("result.pt")[1])
    assert losses.isfinite().tolist() == [False] + [True] * 5
    assert json.loads(Path("map.json").read_text())["modules"]["0"] == "fp32"


def test_a_script_with_its_own_amp_is_left_as_it_is(cli):
    loop = """
    with torch.autocast("cpu", torch.float16):
        loss = loss_of(x, label)
    off.scale(loss).backward()
    seen.append(model[0].weight.grad.norm())
    off.step(optimizer)
    off.update()"""
    Path("train.py").write_text(SCRIPT.format(loop).replace("enabled=False", "enabled=True"))
    results = [(cli("run", *flags, "train.py").exit_code, result()) for flags in ([], ["--amp"])]
    torch.testing.assert_close(*((status, *found[:2]) for status, found in results), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("zoo.mlp()", "zoo.mlp().half()", "weights in FP32"),
        ("loss_of(x, label).back", "model[0].bias.sum().back", "no call"),
    ],
)
def test_what_it_cannot_do_is_refused(cli, old, new, said):
    Path("train.py").write_text(SCRIPT.format(LOOPS["updates by hand"]).replace(old, new))
    refused = cli("run", "--amp", "train.py")
    assert (refused.exit_code, said in refused.stderr, Path("result.pt").exists()) == (2, True, False)


def test_bfloat16_weights_are_widened_with_their_statistics_and_as_they_are_unfrozen(cli):
    loop = """
    model[0].requires_grad_(step > 2)
    zoo.classify(model, (x.bfloat16(), label)).backward()
    seen.append(torch.tensor(model[0].weight.dtype.itemsize))"""
    network = "nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8)).bfloat16()"
    Path("train.py").write_text(SCRIPT.format(loop).replace("zoo.mlp()", network))
    assert cli("run", "--amp", "train.py").exit_code == 0
    assert torch.load("result.pt")[1:] == [[2, 2, 2, 4, 4, 4], [torch.float16]]


def test_a_scan_too_leaves_the_data_in_fp32_after_a_check_of_the_shape(cli):
    loop = """
    model(x)
    zoo.classify(model, (x / (1e3 * x @ (1e3 * x.T)).max().sqrt() * 1e4, label)).backward()
    update()"""
    Path("train.py").write_text(SCRIPT.format(loop).replace("0.1 / TINY", "0.01"))
    scanned = cli("scan", "--steps", 2, "train.py")
    assert scanned.exit_code == 0, scanned.stdout


def test_a_line_search_gets_true_gradients_although_they_overflow_at_first(cli):
    loop = """
    def closure():
        model.zero_grad()
        (loss := nn.functional.mse_loss(model(x), 30 * x[:, :8])).backward()
        return loss
    seen += [torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe").step(closure), closure()]
    break"""
    Path("train.py").write_text(SCRIPT.format(loop))
    runpy.run_path("train.py")
    wanted = result()[1]
    assert cli("run", "--amp", "train.py").exit_code == 0
    assert wanted[1] < 0.9 * wanted[0]
    assert result()[1] == pytest.approx(wanted, rel=0.05)


def test_a_pass_that_has_led_to_a_step_is_not_tried_again(cli, monkeypatch):
    tried, highest = [], Trials.highest
    monkeypatch.setattr(Trials, "highest", lambda trials, scale: tried.append(scale) or highest(trials, scale))
    Path("train.py").write_text(SCRIPT.format("    loss_of(x.requires_grad_(), label).backward()\n    update()"))
    assert (cli("run", "--amp", "train.py").exit_code, len(tried)) == (0, 1)


@pytest.mark.parametrize(
    "update", ["average.update_parameters(model)", "next(average.parameters()).data.lerp_(model[0].weight.data, 0.5)"]
)
def test_an_average_of_bfloat16_weights_follows_them_once_they_are_widened(cli, update):
    start = (
        "from torch.optim.swa_utils import *\naverage = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))"
    )
    loop = f"""
    loss_of(x.bfloat16(), label).backward()
    update()
    {update}
    seen.append((average.module[0].weight - zoo.mlp()[0].weight).norm())"""
    source = SCRIPT.format(loop).replace("zoo.mlp(),", "zoo.mlp().bfloat16(),")
    Path("train.py").write_text(source.replace("for step,", f"{start}\nfor step,"))
    assert cli("run", "--amp", "train.py").exit_code == 0
    weights, moved, _ = torch.load("result.pt")
    assert moved[-1] == pytest.approx((weights[0] - zoo.mlp()[0].weight).norm().item(), rel=0.25)


def test_a_scan_and_catch_are_not_put_off_by_a_scaler_that_is_never_used(cli):
    source = SCRIPT.format(LOOPS["makes a scaler and never uses it"]).replace("1e-7", "1.0")
    Path("train.py").write_text(source)
    scanned = cli("scan", "--steps", 3, "train.py")
    assert (scanned.exit_code, "run --amp" in scanned.stdout) == (0, True), scanned.stdout
    Path("train.py").write_text(source.replace("zoo.mlp()", "zoo.loud_net()"))
    assert "to FP32: module 0" in cli("run", "--amp", "--catch", "train.py").stderr


def test_a_scaler_that_is_first_used_after_a_check_of_the_gradients_takes_over(cli):
    loop = """
    if not step:
        loss_of(x, label).backward()
        optimizer.zero_grad()
    off.scale(loss_of(x, label)).backward()
    seen.append(model[0].weight.grad.norm() / off.get_scale())
    off.step(optimizer), off.update(), optimizer.zero_grad()"""
    Path("train.py").write_text(SCRIPT.format(loop).replace("enabled=False", "init_scale=2.0**20"))
    runpy.run_path("train.py")
    wanted = result()[1]
    assert "ended at 2^20" in cli("run", "--amp", "train.py").stderr
    assert result()[1] == pytest.approx(wanted, rel=0.02)


def test_a_bfloat16_teacher_keeps_its_size_and_a_student_may_begin_in_inference_mode(cli):
    loop = """
    teacher = teacher if step else nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8)).bfloat16().eval()
    with torch.inference_mode():
        teacher(x.bfloat16()), model(x.bfloat16())
    loss_of(x.bfloat16(), label).backward()
    update()
    seen.append(torch.tensor(teacher[0].weight.dtype.itemsize))"""
    network = "nn.Sequential(nn.Linear(32, 8), nn.LayerNorm(8)).bfloat16()"
    Path("train.py").write_text(SCRIPT.format(loop).replace("zoo.mlp()", network))
    assert cli("run", "--amp", "train.py").exit_code == 0
    assert torch.load("result.pt")[1:] == [[2] * 6, [torch.float16]]


def test_a_trace_in_inference_mode_leaves_no_autocast_behind(cli):
    loop = """
    model(x)
    with torch.inference_mode():
        torch.jit.trace(model, x, check_trace=False)
    loss_of(x, label).backward()
    seen.append(torch.tensor(torch.is_autocast_enabled("cpu")))"""
    Path("train.py").write_text(SCRIPT.format(loop))
    assert (cli("run", "--amp", "train.py").exit_code, any(result()[1])) == (0, False)


def test_an_export_is_in_fp32_after_a_call_that_led_to_no_backward_pass(cli):
    loop = """
    model(x)
    seen.append(torch.tensor("Half" in str(torch.jit.trace(model, x, check_trace=False).inlined_graph)))"""
    Path("train.py").write_text(SCRIPT.format(loop))
    assert (cli("run", "--amp", "train.py").exit_code, any(result()[1])) == (0, False)
