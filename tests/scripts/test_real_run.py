"""A scan lets a script run in FP16 as it is written, and judges that run."""

import json
import re
from pathlib import Path

import pytest

from fp16doctor.listeners.watch.casts import CastProbe
from tests.cli.test_commands import validate
from tests.zoo import ROOT

SCRIPTS = ROOT / "tests" / "whole_scripts"
EXPECTED = json.loads((SCRIPTS / "expected.json").read_text())
QUICK = ("denormalised_forecast", "half_embedding_rows", "matching_cost_numpy", "pixel_ce_mean", "ssim_dark_images")

LOOP = """
import torch, torch.nn.functional as F
from tests import zoo
model, scaler = zoo.mlp(), torch.amp.GradScaler("cpu", 1024.0)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
{setup}
for step, (x, label) in enumerate(zoo.data(40)):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        out = model(x)
        loss = F.cross_entropy(out, label)
        {loss}
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    {after}
"""


def scan(cli, script, *options):
    result = cli("scan", script, "--device", "cpu", "--json", "report.json", *options)
    assert result.exit_code in (0, 1), result.output
    return json.loads(Path("report.json").read_text())


def scan_loop(cli, *options, setup="", loss="", after="", source=LOOP):
    Path("train.py").write_text(source.format(setup=setup, loss=loss, after=after))
    return scan(cli, "train.py", "--steps", 3, *options)


def faults(report):
    return [(one["code"], one["source"]) for one in report["findings"] if one["severity"] != "note"]


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=() if one in QUICK else pytest.mark.long) for one in EXPECTED]
)
def test_a_script_is_diagnosed_to_its_line_and_its_fixed_twin_is_safe(cli, name):
    expected = EXPECTED[name]
    report = scan(cli, SCRIPTS / f"{name}.py", *expected["flags"])
    assert re.fullmatch(expected["verdict"], report["verdict"])
    validate("report.json", "report")
    if report["verdict"] != "safe":
        first = report["findings"][0]
        assert first["source"].endswith("# <- fault")
        assert re.search(expected.get("advice", "."), first["message"] + first["fix"])
    if (twin := SCRIPTS / "fixed" / f"{name}.py").exists():
        assert scan(cli, twin, *expected["flags"])["verdict"] == "safe"


def test_the_script_is_started_once_and_trains_as_it_does_under_run(cli):
    log = 'print(step, loss.item(), file=open("log.txt", "a"))'
    report = scan_loop(cli, after=log)
    scanned = Path("log.txt").read_text().splitlines()
    Path("log.txt").unlink()
    assert cli("run", "train.py").exit_code == 0
    assert scanned == Path("log.txt").read_text().splitlines()[:3]
    assert (report["verdict"], report["gradient_error"] < 0.05) == ("safe", True)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("loss = loss + (out.relu() / (out.relu() + (1e-8 if out.dtype == torch.half else 1e-6))).mean()", "CN001"),
        ("peak = ((out * 1e3) * (out * 1e3)).max().item(); loss = loss * (peak / (peak + 1))", "OV005"),
        ("loss = loss * float(1 / (1 / (out * 1e3 * 1e3).abs().max().detach().numpy()))", "OV005"),
        ("loss = loss + (torch.full((8,), 1e3).type(out.type()) * 1e3 * out).mean()", "OV005"),
    ],
    ids=["dtype branch", "item", "numpy", "type string"],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_fault_that_an_fp32_recording_would_miss_is_found_on_its_line(cli, line, code):
    report = scan_loop(cli, loss=line)
    assert (report["verdict"], faults(report)[0]) == ("broken", (code, line))


def test_a_loop_that_drops_its_non_finite_steps_is_stopped_and_diagnosed(cli):
    line = "loss = loss + (out * 1e3 * 1e3).mean()"
    report = scan_loop(cli, loss=f"{line}\n    if not loss.isfinite(): continue", source=LOOP.replace("40", "10**9"))
    assert (report["verdict"], faults(report)[0], report["run"]["steps"]) == ("broken", ("OV005", line), 3)


def test_a_step_that_fp16_makes_raise_is_still_compared_and_so_is_what_follows_it(cli):
    first, second = (
        "loss = loss + out.masked_fill(out > 9, -1e9).mean()",
        "loss = F.binary_cross_entropy(loss.sigmoid(), torch.ones(()))",
    )
    report = scan_loop(cli, loss=f"{first}\n        {second}")
    assert (faults(report), report["run"]["steps"]) == ([("CN004", first), ("LS002", second)], 3)


def test_an_exception_that_the_script_handles_is_no_fault(cli):
    handled = "try: out.masked_fill(out > 9, -1e9)\n        except RuntimeError: pass"
    assert scan_loop(cli, loss=handled)["verdict"] == "safe"


@pytest.mark.parametrize(("test", "code"), [("y.dtype == torch.float32", "OP003"), ("y.dim() == 3", "LP011")])
def test_an_exception_is_put_down_to_fp16_only_if_fp32_does_not_raise(cli, test, code):
    check = f"def check(module, args, y):\n    assert step < 2 or {test}\nmodel[0].register_forward_hook(check)"
    assert [one for one, _ in faults(scan_loop(cli, setup=check))] == [code]


def test_an_exception_of_our_own_recording_is_said_to_be_ours(cli, monkeypatch):
    monkeypatch.setattr(CastProbe, "stale_read", CastProbe.after_cast)
    Path("train.py").write_text(LOOP.format(setup="", loss="", after=""))
    result = cli("scan", "train.py")
    assert (result.exit_code, "bug of ours" in result.stderr, result.stdout) == (3, True, "")


EVALUATE = "with torch.{}(), torch.autocast('cpu'): [model(x * (1e6 if at == {} else 1)) for at in range(40)]"


@pytest.mark.parametrize(
    ("after", "code"),
    [
        (EVALUATE.format("no_grad", 0), "LP020"),
        (EVALUATE.format("inference_mode", 0), "LP020"),
        (EVALUATE.format("no_grad", 39), "LP026"),
        ("error = (out.detach() + 2000).float() - 2000", "LP026"),
    ],
    ids=["evaluation", "inference mode", "late in a long evaluation", "digits of a metric"],
)
def test_a_fault_beside_the_step_is_a_warning_on_its_line(cli, after, code):
    report = scan_loop(cli, "--steps", 1, after=after)
    assert (report["verdict"], faults(report)[0]) == ("at-risk", (code, after))


def test_the_report_says_what_never_ran(cli):
    accumulating = LOOP.replace("    scaler.step(optimizer)\n    scaler.update()\n", "")
    caveats = " ".join(scan_loop(cli, source=accumulating)["run"]["caveats"])
    assert ("No optimizer step" in caveats, "No evaluation" in caveats) == (True, True)
    assert scan_loop(cli, after="with torch.no_grad(): model(x)")["run"]["caveats"] == []


def test_steps_are_compared_on_the_weights_that_they_had(cli):
    report = scan_loop(cli, after="model[0].weight.data *= 1e6 if step == 0 else 1e-6 if step == 1 else 1")
    assert [(one["module"], one["step"]) for one in report["findings"] if one["severity"] == "error"][:1] == [("0", 1)]
    assert report["bfloat16"] is not None


def test_a_soft_prompt_is_compared_though_it_belongs_to_no_model(cli):
    prompt = "prompt = torch.zeros(32, requires_grad=True); model.requires_grad_(False)"
    prompt += "; optimizer = torch.optim.SGD([prompt], 0.1)"
    report = scan_loop(cli, setup=prompt, source=LOOP.replace("model(x)", "model(x + prompt)"))
    assert (report["verdict"], 0 < report["gradient_error"] < 0.05) == ("safe", True)


PLAIN = """
import torch
from tests import zoo
model = zoo.loud_net()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in zoo.data():
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled={setup}):
        loss = zoo.classify(model, batch)
    assert loss.isfinite()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize("in_bf16", [False, True])
def test_a_script_with_no_fp16_runs_as_under_amp_and_then_under_its_map(cli, in_bf16):
    report = scan_loop(cli, setup=in_bf16, source=PLAIN)
    assert (report["verdict"], report["run"]["needs_amp"], report["findings"][0]["module"]) == ("broken", True, "0")
    assert cli("tune").exit_code == 0
    assert scan(cli, "train.py", "--steps", 2, "--map", "precision_map.json")["verdict"] == "safe"


def test_a_map_is_written_beside_a_warning_of_what_it_cannot_cure(cli):
    clips = LOOP.replace(
        "    scaler.step", "    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n    scaler.step"
    )
    assert faults(scan_loop(cli, source=clips))[0][0] == "LP001"
    tuned = cli("tune")
    assert (tuned.exit_code, "The map does not cure LP001" in tuned.stdout) == (0, True)


BY_HAND = """
import torch, torch.nn.functional as F
from tests import zoo
model, scaler, scale = zoo.mlp(), torch.amp.GradScaler("cpu", 1024.0), 2.0**24
weights, fp16 = list(model.parameters()), torch.autocast("cpu", torch.float16)
optimizer = torch.optim.SGD(weights, 0.1)
queue = torch.randn(64, 8)
def update(loss):
    optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
for step, (x, label) in enumerate(zoo.data(40)):
    {loss}
"""
HAND_SCALE = """with fp16: loss = F.cross_entropy(model(x), label)
    optimizer.zero_grad(); (loss * scale).backward()
    if all(one.grad.isfinite().all() for one in weights):
        for one in weights: one.grad /= scale
        optimizer.step()
    else: scale /= {}"""
UNUSUAL = {
    "a loss scale of its own": HAND_SCALE.format(16),
    "gradient penalty": """with fp16: loss = F.cross_entropy(model(x), label)
    gradients, inverse = torch.autograd.grad(scaler.scale(loss), weights, create_graph=True), 1 / scaler.get_scale()
    update(loss + sum((one * inverse).pow(2).sum() for one in gradients).sqrt())""",
    "a queue written through a view": """with fp16: out = model(x); loss = F.cross_entropy(out @ queue.clone().T, label)
    queue[step % 2 * 32 :][:32] = out.detach(); update(loss)""",
    "functional_call": """named = {name: weight * 0.9 for name, weight in model.named_parameters()}
    with fp16: loss = F.cross_entropy(torch.func.functional_call(model, named, x), label)
    update(loss)""",
    "bare weights": """with fp16: loss = F.cross_entropy(x @ weights[0].T, label)
    update(loss)""",
    "a batch made from a gradient": """with fp16: loss = F.cross_entropy(model(x.requires_grad_()), label)
    scaler.scale(loss).backward(); attacked = (x + 0.05 * x.grad.sign()).detach()
    with fp16: loss = F.cross_entropy(model(attacked), label)
    update(loss)""",
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_healthy_loop_is_compared_with_fp32_and_is_safe(cli, kind):
    report = scan_loop(cli, "--steps", 5, loss=UNUSUAL[kind], source=BY_HAND)
    assert (report["verdict"], faults(report), 0 < report["gradient_error"] < 0.05) == ("safe", [], True)


def test_a_loss_scale_of_its_own_that_never_backs_off_is_a_fault(cli):
    assert scan_loop(cli, loss=HAND_SCALE.format(1), source=BY_HAND)["verdict"] == "broken"


def test_a_float16_array_that_overflows_in_numpy_is_named(cli):
    line = "error = (out.detach().numpy() * 1e4) ** 2"
    assert faults(scan_loop(cli, after=line)) == [("LP027", line)]


ARRAYS = """
import types, numpy as np
def sigmoid(x): return 1 / (1 + np.exp(-x))
"""
WIDE, HALF = "out.detach().numpy().astype(np.float32)", "out.detach().numpy()"


@pytest.mark.parametrize(
    ("line", "codes"),
    [
        (f"np.exp({WIDE} + 100)", []),
        (f"half = {HALF}; sigmoid(half.astype('float64') - 1000)", []),
        (f"kept = types.SimpleNamespace(all={{'scores': [{WIDE}]}}); np.exp(np.stack(kept.all['scores']) + 100)", []),
        (f"wide = {WIDE}; sigmoid({HALF}[wide < 9] - 20)", ["LP027"]),
        (f"wide = {WIDE}; wide + ({HALF}[wide < 9].reshape(wide.shape) + float(300)) ** 2", ["LP027"]),
    ],
    ids=["widened in place", "in a function", "in a container", "float16 in a function", "float16 beside float32"],
)
def test_an_overflow_in_numpy_counts_only_if_it_is_in_float16(cli, line, codes):
    assert [code for code, _ in faults(scan_loop(cli, "--steps", 1, setup=ARRAYS, after=line))] == codes


@pytest.mark.parametrize(("use", "status"), [("", 0), ("(x.half())", 1)], ids=["saved", "called"])
def test_a_halved_copy_that_overflows_costs_the_map_only_if_it_is_called(cli, use, status):
    setup = "import copy; model[0].register_buffer('count', torch.tensor([1e6]))"
    Path("train.py").write_text(LOOP.format(setup=setup, loss="", after=f"copy.deepcopy(model).half(){use}"))
    result = cli("tune", "--steps", 2, "--device", "cpu", "train.py")
    assert (result.exit_code, "HW001" in result.output) == (status, True)


def test_an_fp32_prompt_before_a_frozen_fp16_model_is_scanned_as_written(cli):
    source = (ROOT / "tests" / "loops" / "soft_prompt_adam.py").read_text()
    Path("train.py").write_text(source.replace("dtype=model[0].weight.dtype, ", "").replace("range(60)", "range(3)"))
    report = scan(cli, "train.py")
    assert (report["verdict"], report["run"]["needs_amp"]) == ("safe", False)


def test_a_loop_that_sets_its_gradients_from_autograd_grad_is_stopped_after_its_steps(cli):
    step = """with fp16: loss = F.cross_entropy(model(x), label)
    for weight, gradient in zip(weights, torch.autograd.grad(loss, model.parameters())): weight.grad = gradient
    optimizer.step(); assert step < 3"""
    report = scan_loop(cli, loss=step, source=BY_HAND)
    assert (report["run"]["steps"], [code for code, _ in faults(report)]) == (3, ["RF005"])


def test_a_frozen_encoder_that_feeds_the_step_is_no_evaluation(cli):
    source = LOOP.replace("out = model(x)", "with torch.no_grad(): x = encoder(x)\n        out = model(x)")
    report = scan_loop(cli, setup="encoder = torch.nn.Linear(32, 32)", source=source)
    assert report["run"]["caveats"] == ["No evaluation ran in these steps, so none was tested."]


def test_a_step_that_the_script_aborts_is_not_reported_again_as_side_code(cli):
    report = scan_loop(cli, setup=False, source=PLAIN)
    assert (report["verdict"], "LP020" in dict(faults(report))) == ("broken", False)
