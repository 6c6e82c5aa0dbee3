import json
import re
from pathlib import Path

import pytest
import torch

from tests.cli.test_commands import validate
from tests.zoo import CASES, ROOT

SCRIPT = """
import runpy, sys, torch
case = runpy.run_path(sys.argv[1])
assert sys.argv[2:] == ["--steps", "7"] and __name__ == "__main__"
torch.manual_seed(0)
model = case["build_model"]()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler("cpu", 2.0**24)
for index, batch in enumerate(case["batches"]()):
    try:
        with torch.autocast("cpu", torch.float16):
            loss = case["loss"](model, batch)
        scaler.scale(loss).backward()
        if index % 2:
            assert all(each.grad is None or each.grad.isnan().numel() for each in model.parameters())
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
    except ValueError:
        pass
"""


def watch(cli, *arguments, steps=20):
    result = cli("watch", "--steps", steps, "--json", "report.json", *arguments)
    return result, json.loads(Path("report.json").read_text())


def watch_case(cli, name, steps=20):
    Path("train.py").write_text(SCRIPT)
    return watch(cli, "train.py", CASES / f"{name}.py", "--steps", 7, steps=steps)


@pytest.mark.parametrize(
    "name",
    [
        "healthy_convnet",
        *(pytest.param(one, marks=pytest.mark.slow) for one in ("healthy_transformer", "healthy_recurrent")),
    ],
)
def test_a_correct_loop_is_safe_though_its_first_steps_are_skipped(cli, name):
    backward = torch.autograd.backward
    result, report = watch_case(cli, name, steps=12)
    assert (result.exit_code, report["verdict"], report["findings"], report["run"]["steps"]) == (0, "safe", [], 12)
    assert "cannot check" in report["run"]["caveats"][0]
    assert report["loss_scale"]["max"] < 2**24
    assert torch.autograd.backward is backward
    validate("report.json", "report")


@pytest.mark.parametrize(
    ("name", "module", "code"),
    [
        ("attention_logits", "blocks.2.attn", "OV001"),
        ("eps_rounds_to_zero", "level", "CN001"),
        ("mask_constant", "pool", "CN004"),
        ("focal_loss", None, "LS001"),
    ],
)
def test_a_fault_in_the_model_is_diagnosed_to_its_line(cli, name, module, code):
    result, report = watch_case(cli, name, steps=3)
    first = report["findings"][0]
    assert (result.exit_code, report["verdict"], first["code"], first["module"]) == (1, "broken", code, module)
    assert first["source"].endswith("# <- fault")


def test_gradients_that_flush_under_the_scaler_are_seen(cli):
    Path("train.py").write_text(SCRIPT.replace(", 2.0**24", ""))
    _, report = watch(cli, "train.py", CASES / "tiny_gradients.py", "--steps", 7, steps=4)
    assert (report["verdict"], report["findings"][0]["code"]) == ("needs-scale", "LP012")


def test_clipping_before_unscaling_is_diagnosed_to_its_line(cli):
    _, report = watch(cli, ROOT / "examples/clips_too_early.py")
    (finding,) = report["findings"]
    assert (finding["code"], finding["source"]) == ("LP001", "nn.utils.clip_grad_norm_(model.parameters(), 1.0)")


@pytest.mark.parametrize("source", ["print('no training here')", "raise SystemExit(0)", "open('missing')"])
def test_a_script_that_never_steps_is_inconclusive(cli, source):
    Path("train.py").write_text(source)
    result, report = watch(cli, "train.py")
    assert (result.exit_code, report["verdict"]) == (3, "inconclusive")
    assert ("FileNotFoundError" in result.stdout) == ("open" in source)


LIGHTNING = """
import sys, lightning, torch
from lightning.pytorch.plugins import MixedPrecision
from tests import zoo
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = zoo.loud_net(float(sys.argv[1]))
    def training_step(self, batch):
        return zoo.classify(self.net, batch)
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
plugins = [MixedPrecision("16-mixed", "cpu")] if sys.argv[2] == "half" else None
trainer = lightning.Trainer(accelerator="cpu", plugins=plugins, logger=False, gradient_clip_val=1.0)
trainer.fit(Task(), zoo.data())
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [((1, "half"), []), ((600, "half"), [("OV005", "net.0"), ("DT001", "net.2")]), ((1, "full"), [("LP010", "")])],
)
def test_it_finds_its_way_in_lightning(cli, arguments, wanted):
    Path("train.py").write_text(LIGHTNING)
    _, report = watch(cli, "train.py", *arguments, steps=6)
    assert (report["run"]["steps"], [(each["code"], each["module"]) for each in report["findings"]]) == (6, wanted)


TRAINER = """
import sys, torch, transformers
from fp16doctor.integrations.transformers import attach
sizes = dict(n_embd=16, n_layer=1, n_head=2, vocab_size=20)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (400, 9))]
arguments = transformers.TrainingArguments("run", fp16=True, use_cpu=True)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
if sys.argv[1:]:
    attach(trainer)
trainer.train()
"""


@pytest.mark.parametrize(("arguments", "codes"), [([], []), (["attach"], [])])
@pytest.mark.slow
def test_it_finds_its_way_in_trainer_with_or_without_attach(command, arguments, codes):
    Path("train.py").write_text(TRAINER)
    assert command("watch", "--steps", 5, "--json", "report.json", "train.py", *arguments).returncode == 0
    report = json.loads(Path("report.json").read_text())
    assert (report["run"]["steps"], [each["code"] for each in report["findings"]]) == (5, codes)


LOOPS = ROOT / "tests" / "loops"
EXPECTED_OF_LOOPS = json.loads((LOOPS / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED_OF_LOOPS)
def test_a_faulty_loop_is_diagnosed_to_its_line_and_its_fixed_twin_is_safe(cli, name):
    expected, (_, report) = EXPECTED_OF_LOOPS[name], watch(cli, LOOPS / f"{name}.py", steps=60)
    assert report["verdict"] == expected["verdict"]
    if expected["verdict"] == "safe":
        assert report["loss_scale"]["min"] <= expected["scale"] <= report["loss_scale"]["max"]
        assert {"0", "1", "2"} <= {module["name"] for module in report["modules"]}
        return
    first = report["findings"][0]
    assert first["source"].endswith("# <- fault")
    assert re.search(expected.get("advice", "."), first["message"] + first["fix"])
    assert watch(cli, LOOPS / "fixed" / f"{name}.py", steps=20)[1]["verdict"] == "safe"


LOOP = """
import torch, torch.nn.functional as F
torch.manual_seed(0)
model = torch.nn.Linear(16, 16).cuda()
halves = [torch.ones(4, requires_grad=True) for _ in range(2)]
optimizer, scaler = torch.optim.SGD([*model.parameters(), *halves], 0.1), torch.cuda.amp.GradScaler(1024.0)
def clip_gradients(max_norm):
    torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm * scaler.get_scale())
for x in torch.randn(12, 32, 16, device="cuda"):
    optimizer.zero_grad()
    with torch.cuda.amp.autocast():
        loss = F.mse_loss(model(x), x)
    penalty = model.weight.square().mean()
    {}
    scaler.step(optimizer)
    scaler.update()
"""
BACKWARD = "scaler.scale(loss).backward(); "
SLOPE = "(g,) = torch.autograd.grad(scaler.scale(loss), model.weight, create_graph=True); "


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("line", "codes"),
    [
        ("(scaler.scale(loss) + penalty).backward()", ["LP014"]),
        ("(scaler.scale(loss) + scaler.scale(penalty)).backward()", []),
        ("(scaler.scale(loss) + penalty * scaler.get_scale()).backward()", []),
        (BACKWARD + "model.weight.grad /= scaler.get_scale()", ["LP014"]),
        (BACKWARD + "model.weight.grad /= 4", []),
        (SLOPE + "scaler.scale(loss + 1e-9 * g.square().sum()).backward()", ["LP014"]),
        (SLOPE + "scaler.scale(loss + (g / scaler.get_scale()).square().sum()).backward()", []),
        (
            "loss = loss * (1e3 if scaler.get_scale() > 256 else 1); "
            + SLOPE
            + "scaler.scale(loss + (g / scaler.get_scale()).square().sum().sqrt()).backward()",
            [],
        ),
        (BACKWARD + "model.weight.grad *= (1 / model.weight.grad.norm()).clamp(max=1)", ["LP001"]),
        (BACKWARD + "torch.nn.utils.clip_grad_norm_(model.parameters(), scaler.get_scale())", []),
        (BACKWARD + "print(model.weight.grad.norm().item() / scaler.get_scale())", []),
        (BACKWARD + "optimizer.zero_grad()", ["LP019"]),
        (BACKWARD + "torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3 * scaler.get_scale())", []),
        (BACKWARD + "clip_gradients(1.0)", []),
        ("loss = loss + torch.cat(halves).square().sum(); " + BACKWARD, []),
        (BACKWARD + "model.weight.grad.add_(model.weight.data, alpha=0.1)", ["LP014"]),
        (BACKWARD + "scaler.unscale_(optimizer); model.weight.grad.add_(model.weight.data, alpha=0.1)", []),
        ("model.weight.register_hook(lambda g: g.clamp(-1, 1)); " + BACKWARD, ["LP001"]),
        ("model.weight.register_hook(lambda g: g * model.weight.data.clamp(-1, 1).abs()); " + BACKWARD, []),
        ("(model.weight.grad,) = torch.autograd.grad(scaler.scale(loss), model.weight)", []),
    ],
)
def test_the_scale_is_followed_through_any_spelling(cli, line, codes):
    Path("train.py").write_text(LOOP.format(line))
    assert [finding["code"] for finding in watch(cli, "train.py")[1]["findings"]][:1] == codes


@pytest.mark.parametrize(
    ("source", "headline"),
    [
        (LOOP.format(BACKWARD + "1 / 0"), "The script raised before"),
        (LOOP.format(BACKWARD) + "1 / 0", "The script raised."),
        (LOOP.format(BACKWARD).replace("autocast()", "autocast(False)"), "No op ran in FP16"),
        (
            LOOP.format(BACKWARD + "torch.nn.utils.clip_grad_norm_(model.parameters(), 1)"),
            "The training loop is at fault",
        ),
    ],
    ids=["early crash", "late crash", "no FP16", "loop"],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_headline_claims_no_more_than_was_seen(cli, source, headline):
    Path("train.py").write_text(source)
    report = watch(cli, "train.py")[1]
    assert (report["headline"].startswith(headline), report["verdict"] != "safe") == (True, True)


TWO_MODELS = """
import copy, torch
from tests import zoo
class Generator(torch.nn.Linear):
    pass
generator, critic = Generator(8, 32), zoo.loud_net()
average, optimizer = copy.deepcopy(critic), torch.optim.SGD(critic.parameters())
scaler = torch.amp.GradScaler("cpu")
for x, _ in zoo.data():
    with torch.autocast("cpu", torch.float16):
        loss = critic({}).float().mean()
    scaler.scale(loss).backward()
    with torch.no_grad():
        average(x)
    scaler.step(optimizer)
    scaler.update()
"""


@pytest.mark.parametrize(("given", "name"), [("generator(x[:, :8])", "Sequential.0"), ("x", "0")])
def test_a_module_has_the_name_that_a_scan_gives_it(cli, given, name):
    Path("train.py").write_text(TWO_MODELS.format(given))
    assert watch(cli, "train.py", steps=2)[1]["findings"][0]["module"] == name
    cli("scan", "train.py", "--steps", 2, "--json", "scan.json")
    assert json.loads(Path("scan.json").read_text())["findings"][0]["module"] == name


def first_finding(cli, script, steps):
    """Its code and source line, in a list that is empty if there is none."""
    Path("train.py").write_text(script)
    first = watch(cli, "train.py", steps=steps)[1]["findings"][:1]
    return [(finding["code"], finding["source"]) for finding in first]


OWN_OPTIMIZER = """
import torch
from tests import zoo
class Normalising(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            {}
            weight -= 0.01 * update
model, scaler = zoo.mlp(), torch.amp.GradScaler("cpu", 1.0)
optimizer = Normalising(model.parameters(), {{}})
for batch in zoo.data():
    with torch.autocast("cpu", torch.float16):
        loss = zoo.classify(model, batch)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


@pytest.mark.parametrize(
    ("line", "codes"),
    [
        ("update = (weight.grad * 1e8).half(); update /= update.norm()", ["OV003"]),
        ("update = weight.grad * 1e8; update = (update / update.norm()).half()", []),
    ],
)
def test_a_cast_inside_the_scripts_own_optimizer_is_checked(cli, line, codes):
    assert first_finding(cli, OWN_OPTIMIZER.format(line), steps=4) == [(code, line) for code in codes]


BESIDE = """
import copy, torch
from tests import zoo
torch.manual_seed(0)
table, norm = torch.nn.Embedding(64, 32).half().requires_grad_(False), torch.nn.BatchNorm1d(8)
master, model, scaler = table.weight.float(), zoo.mlp(), torch.amp.GradScaler("cpu", 1024.0)
optimizer, rows = torch.optim.SGD(model.parameters(), 0.1), torch.arange(32)
norm.running_var.fill_(1e6)
for x, label in zoo.data():
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = zoo.classify(model, (x + table(rows), label))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    with torch.no_grad():
        {}
    scaler.update()
"""


@pytest.mark.parametrize(
    ("line", "codes"),
    [
        ("table.weight[rows] = (table(rows).float() - 1e-5 * x).half()", ["HW004"]),
        ("table.weight.copy_(table.weight.float() - 1e-5)", ["HW004"]),
        ("table.weight[rows] = (table(rows).float() - 1e-2 * x).half()", []),
        ("table.weight.copy_(master.sub_(1e-5))", []),
        ("copy.deepcopy(norm).half()", ["HW001"]),
        ("copy.deepcopy(model).half()", []),
    ],
)
def test_what_the_loop_itself_stores_in_fp16_is_checked(cli, line, codes):
    assert first_finding(cli, BESIDE.format(line), steps=6) == [(code, line) for code in codes]


FOLDS = """
import torch
from tests import zoo
for fold in range(4):
    model, scaler = zoo.mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for batch in zoo.data(8):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = 100 * zoo.classify(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""


def test_a_new_scaler_for_each_fold_is_no_restart(cli):
    Path("train.py").write_text(FOLDS)
    assert "LP024" not in [finding["code"] for finding in watch(cli, "train.py")[1]["findings"]]
    Path("train.py").write_text(
        FOLDS.replace("    optimizer = ", "    optimizer = optimizer if fold else ").replace(
            "model, scaler = zoo.mlp()", "model, scaler = model if fold else zoo.mlp()"
        )
    )
    assert watch(cli, "train.py")[1]["findings"][0]["code"] == "LP024"


def test_a_script_may_trace_its_model_between_steps(cli):
    Path("train.py").write_text(FOLDS + "        torch.jit.trace(model, batch[0])\n")
    report = watch(cli, "train.py", steps=3)[1]
    assert (report["verdict"], report["run"]["steps"]) == ("safe", 3)
