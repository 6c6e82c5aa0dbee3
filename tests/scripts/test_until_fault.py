"""`scan --until-fault` waits for a late fault, and a bare `tune` cures that step."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from fp16doctor.listeners.scan import long_run
from tests.scripts.test_real_run import SCRIPTS, faults, scan

LATE = """
import itertools, torch, torch.nn.functional as F
from tests import zoo
model, scaler = zoo.mlp(), torch.amp.GradScaler("cpu", 2.0**20, growth_interval=4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step, (x, label) in zip(range({steps}), itertools.cycle(zoo.data(8))):
    print(step, file=open("steps.txt", "a"))
    {before}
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


def until_fault(cli, *options, steps=80, before="", loss="", after=""):
    Path("train.py").write_text(LATE.format(steps=steps, before=before, loss=loss, after=after))
    return scan(cli, "train.py", "--until-fault", "--steps", 2, *options)


def steps_taken():
    steps = list(map(int, Path("steps.txt").read_text().split()))
    Path("steps.txt").unlink()
    return steps


@pytest.mark.parametrize(
    ("change", "entry"),
    [
        ({"before": "x = x * (1e5 if step == 50 else 1)"}, "0"),
        ({"before": "model[2].weight.data *= 1e6 if step == 50 else 1"}, "2"),
        ({"loss": "if step >= 50: loss = loss + 1e-9 * (out * 1e3 * 1e3).float().mean()"}, ".loss"),
        ({"before": "x = x * (1e5 if step == 50 else 1)", "loss": "if not loss.isfinite(): continue"}, "0"),
    ],
    ids=["one batch", "the weights", "a branch", "a step that the loop drops"],
)
def test_a_late_fault_is_examined_and_cured_without_training_up_to_it_again(cli, change, entry):
    report = until_fault(cli, **change)
    assert (report["verdict"], report["findings"][0]["step"], max(steps_taken()) < 54) == ("broken", 50, True)
    assert Path(".fp16doctor/fault.pt").stat().st_mode & 0o077 == 0
    tuned = cli("tune")
    assert (tuned.exit_code, max(steps_taken()) < 10) == (0, True), tuned.output
    assert entry in json.loads(Path("precision_map.json").read_text())["reasons"]
    cli("scan", "train.py", "--steps", 1)
    assert not Path(".fp16doctor/fault.pt").exists()


def test_routine_overflows_are_no_fault_and_the_last_steps_get_the_verdict(cli):
    report = until_fault(cli, after="if step == 79: assert scaler.get_scale() < 2**22")
    assert (report["verdict"], steps_taken(), report["gradient_error"] < 0.05) == ("safe", list(range(80)), True)
    assert "80 steps" in report["run"]["caveats"][0]


LARGE_GRADIENTS = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(100, 1, bias=False).half()
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
for step in range(12):
    print(step, file=open("steps.txt", "a"))
    optimizer.zero_grad()
    model(torch.full((100,), 1e4 * (-1) ** step).half()).float().sum().backward()
    optimizer.step()
"""


def test_finite_gradients_are_no_fault_though_their_norm_overflows_fp16(cli):
    Path("train.py").write_text(LARGE_GRADIENTS)
    report = scan(cli, "train.py", "--until-fault", "--steps", 2)
    assert (steps_taken(), report["run"]["late_step"]) == (list(range(12)), None)


def test_a_silent_fault_in_the_last_steps_is_found(cli):
    line = "if step > 40: loss = F.cross_entropy(out + 6000, label)"
    assert faults(until_fault(cli, loss=line))[0][1] == line


def test_a_scale_that_collapses_is_a_fault_though_every_loss_is_finite(cli):
    report = until_fault(cli, steps=10**9, loss="if step > 20: loss = loss + (out * 0).sqrt().mean()")
    assert report["verdict"] == "broken-in-fp32"


def test_a_late_evaluation_that_overflows_ends_the_wait(cli):
    line = "with torch.no_grad(), torch.autocast('cpu', torch.float16): model(x * (1e5 if step == 50 else 1))"
    report = until_fault(cli, steps=10**9, after=line)
    assert (report["verdict"], faults(report)[0]) == ("at-risk", ("LP020", line))


def test_an_endless_script_is_judged_when_the_time_is_up(cli):
    report = until_fault(cli, "--timeout", 1, steps=10**9)
    assert (report["verdict"], report["run"]["steps"]) == ("safe", 2)


@pytest.mark.parametrize("options", [("--timeout", 0), ("--timeout", "nan"), ("--until-fault", "--mode", "master")])
def test_options_that_make_no_sense_are_refused_before_the_script_starts(cli, options):
    Path("train.py").write_text("open('started', 'w')")
    assert (cli("scan", "train.py", *options).exit_code, Path("started").exists()) == (2, False)


@pytest.mark.parametrize(("emptied", "prunings"), [(["ckpt-1.pt"], 10), ([], 1)])
def test_slow_pruning_is_put_off_only_if_it_finds_nothing(monkeypatch, emptied, prunings):
    clock, calls = [1.0], []

    def prune(since):
        clock[0] += 1.0
        calls.append(since)
        return emptied

    monkeypatch.setattr(long_run, "time", SimpleNamespace(monotonic=lambda: clock[0], time=lambda: 1.0))
    run = long_run.LongRun(SimpleNamespace(service=lambda _: SimpleNamespace(prune=prune)))
    for step in range(1, 11):
        clock[0] += 1.0
        run.tick(step)
    assert len(calls) == prunings


# It writes 480 MB, and then steps on until that has shrunk, since pruning goes by the clock.
SAVES = """__import__("time").sleep(0.01)
    if step < 120: model.big = torch.zeros(2**20); torch.save(model.big, f"ckpt-{step}.pt")
    held = sum(one.stat().st_size for one in __import__("pathlib").Path().glob("*.pt")) // 2**20
    if step >= 119 and held < 200: print("held", held); torch.load("ckpt-118.pt"); torch.load("ckpt-10.pt")"""


@pytest.mark.slow
def test_old_checkpoints_are_emptied_and_reading_one_is_not_the_scripts_fault(command):
    source = LATE.format(steps=3000, before="", loss="", after=SAVES).replace("from tests import zoo", "")
    Path("train.py").write_text(
        source.replace("zoo.mlp()", "torch.nn.Linear(4, 4)").replace(
            "zoo.data(8)", "[(torch.ones(4), torch.tensor(1))]"
        )
    )
    done = command("scan", "train.py", "--until-fault", "--steps", 2, "--device", "cpu")
    assert (done.returncode, "emptied" in done.stdout) == (0, True), done.stdout + done.stderr
    assert int(done.stderr.partition("held ")[2].split()[0]) < 200


@pytest.mark.long
def test_a_second_derivative_that_grows_past_fp16_is_cured(cli):
    script = SCRIPTS / "pinn_second_derivative.py"

    def last_loss(*options):
        return float(cli("run", *options, script).stdout.split()[-3])

    assert not math.isfinite(last_loss())
    assert (scan(cli, script, "--until-fault")["verdict"], cli("tune").exit_code) == ("broken", 0)
    assert last_loss("--map", "precision_map.json") < 1


RARE = "(out * (1e6 if step == 50 else 1)).abs().max()"


@pytest.mark.parametrize(
    "change",
    [
        {"loss": f"loss = loss + 1e-6 * {RARE}\n    if not loss.isfinite(): loss = model[0].bias.sum() * 0"},
        {"loss": f"with torch.no_grad(): print({RARE}.item())"},
    ],
    ids=["a loss that the loop replaces", "a metric"],
)
def test_a_value_that_never_reaches_the_scaler_ends_the_wait_too(cli, change):
    report = until_fault(cli, **change)
    assert (report["verdict"] != "safe", max(steps_taken()) < 55) == (True, True)


def test_a_scale_that_collapses_for_a_second_optimizers_weights_ends_the_wait(cli):
    source = LATE.replace("model.parameters(), 0.1)", "model[0].parameters(), 0.1)\nhead = model[4].parameters()")
    source = source.replace("for step,", "first = torch.optim.SGD(head, 0.1)\nfor step,")
    source = source.replace("    scaler.step(", "    scaler.step(first); first.zero_grad(); scaler.step(")
    line = "if step > 8: loss = loss + (model[0].bias * 0).sqrt().mean()"
    Path("train.py").write_text(source.format(steps=60, before="", loss=line, after=""))
    report = scan(cli, "train.py", "--until-fault", "--steps", 2)
    assert (report["verdict"], max(steps_taken()) < 50) == ("broken-in-fp32", True)


FOLDS = """
import sys, torch, torch.nn.functional as F
from tests import zoo
for fold in range(2):
    model, scaler = zoo.mlp(), torch.amp.GradScaler("cpu", 1024.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, (x, label) in enumerate(zoo.data(10)):
        model[2].weight.data *= {gain} if (fold, step) == (1, 5) else 1
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), label)
        if not loss.isfinite(): sys.exit(1)
        scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
"""


@pytest.mark.parametrize(("gain", "verdict"), [(1, "safe"), (1e6, "broken")])
def test_a_later_folds_model_is_compared_with_fp32(cli, gain, verdict):
    Path("train.py").write_text(FOLDS.format(gain=gain))
    assert scan(cli, "train.py", "--until-fault", "--steps", 2)["verdict"] == verdict


def test_a_fault_in_a_later_fold_is_cured_by_a_bare_tune(cli):
    Path("train.py").write_text(FOLDS.format(gain=1e6))
    scan(cli, "train.py", "--until-fault", "--steps", 2)
    assert cli("tune").exit_code == 0
    assert "2" in json.loads(Path("precision_map.json").read_text())["reasons"]
    assert cli("run", "--map", "precision_map.json", "train.py").exit_code == 0


def test_the_accuracy_of_an_absent_class_does_not_end_the_wait(cli):
    report = until_fault(cli, steps=12, loss="(out.argmax(-1) == label)[label == 99].float().mean().item()")
    assert (report["verdict"], max(steps_taken())) == ("safe", 11)


def test_a_late_fault_in_a_frozen_encoder_is_not_said_to_leave_training_alone(cli):
    source = LATE.replace("for step,", "encoder = torch.nn.Linear(32, 32)\nfor step,")
    line = "with torch.no_grad(), torch.autocast('cpu'): x = encoder(x * (1e5 if step == 9 else 1)).tanh()"
    Path("train.py").write_text(source.format(steps=20, before=line, loss="", after=""))
    assert faults(scan(cli, "train.py", "--until-fault", "--steps", 2)) == [("OV003", line)]


ERRORS, NONE = "(out - 1).abs().amax(-1)", "(label == 99)"
UNDEFINED = {
    "an empty mean": f"{ERRORS}.detach()[{NONE}].mean().item()",
    "with its graph": f"{ERRORS}[{NONE}].mean().item()",
    "a criterion": f"torch.nn.L1Loss()(out[{NONE}], out[{NONE}]).item()",
    "the spread of one": f"{ERRORS}.detach()[:1].std().item()",
    "a count of zero": f"(({ERRORS}.detach() * {NONE}).sum() / {NONE}.sum()).item()",
    "a running total": f"t = (t if step else 0) + {ERRORS}.detach()[label >= 99 * (step == 4)].mean(); t.item()",
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("metric", UNDEFINED)
def test_a_metric_that_is_nan_in_any_precision_does_not_end_the_wait(cli, metric):
    report = until_fault(cli, steps=10, loss=UNDEFINED[metric])
    assert (report["verdict"], faults(report), max(steps_taken())) == ("safe", [], 9)


def test_a_metric_that_overflows_ends_the_wait_though_an_empty_mean_went_into_it(cli):
    line = f"(out.detach()[{NONE}].mean().nan_to_num() + (out.detach() * (1e6 if step == 5 else 1)).abs().max()).item()"
    report = until_fault(cli, steps=12, loss=line)
    assert (report["verdict"], max(steps_taken()) < 11) == ("at-risk", True)


MANY_FOLDS = """
import gc, weakref, torch, torch.nn.functional as F
from tests import zoo
weights, optimizers = [], []
for fold in range(5):
    model, scaler = zoo.mlp(), torch.amp.GradScaler("cpu", 1024.0, enabled={amp})
    optimizer = torch.optim.Adam(model.parameters())
    weights.append(weakref.ref(model[0].weight)); optimizers.append(weakref.ref(optimizer))
    for x, label in zoo.data(4):
        with torch.autocast("cpu", torch.float16, enabled={amp}):
            loss = F.cross_entropy(model(x), label)
        scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
    with torch.no_grad(): model(x).mean().item()
gc.collect()
print([at for at, one in enumerate(weights) if one() is not None], file=open("alive.txt", "w"))
print([at for at, one in enumerate(optimizers) if one() is not None], file=open("alive.txt", "a"))
"""


@pytest.mark.parametrize("amp", [True, False], ids=["its own AMP", "added AMP"])
def test_the_folds_between_the_first_and_the_last_are_freed(cli, amp):
    Path("train.py").write_text(MANY_FOLDS.format(amp=amp))
    assert scan(cli, "train.py", "--until-fault", "--steps", 2)["verdict"] == "safe"
    weights, optimizers = map(json.loads, Path("alive.txt").read_text().splitlines())
    # The evaluation of the fold before the last is still on a tape.
    assert (set(weights) - {0, 3, 4}, optimizers) == (set(), [4])
