"""What `run` does with a map: it follows the network through a script, and tells what it has done."""

import json
import logging
from pathlib import Path

import pytest
import wrapt

from fp16doctor.listeners.run.process import PATCHED_LIBRARIES
from tests.zoo import ROOT

SCRIPT = """
import gc, os, weakref, torch
from torch import nn
from tests import zoo
def train(model, steps=2, loud_at=None, gain=1, scaler=None):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-9), scaler or torch.amp.GradScaler("cpu", 64.0)
    if os.path.exists("scaler.pt"):
        scaler.load_state_dict(torch.load("scaler.pt"))
    for step, (x, label) in enumerate(zoo.data(steps)):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.cross_entropy(model(x * (1e5 if step == loud_at else 1)), label)
        scaler.scale(loss * gain).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler
def net():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(32, 64), nn.Tanh())
    return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), block, nn.Linear(64, 8))
def dtypes(model):
    seen = []
    hooks = [model[at].register_forward_hook(lambda m, a, out: seen.append(out.dtype.itemsize)) for at in (0, 2, 3)]
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        model(torch.ones(1, 32))
    return seen
"""


def run(cli, code, *options, **given):
    Path("train.py").write_text(SCRIPT + code)
    if given:
        Path("map.json").write_text(json.dumps({"schema": 2} | given))
    return cli("run", *["--map", "map.json"] * bool(given), *options, "train.py")


def saved(path="saved.json"):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    "given", [{"modules": {"2": "fp32"}}, {"loss": "fp32"}, {"modules": {"": "fp32", "0": "fp16"}}]
)
def test_every_module_keeps_its_type(cli, given):
    types = "list(map(type, model.modules()))"
    code = f"model = net(); before = {types}; train(model); print(before == {types})"
    assert run(cli, code, "--catch", **given).stdout == "True\n"


@pytest.mark.parametrize(
    "compiled", ["model = torch.compile(model, backend='eager')", "model.compile(backend='eager')"]
)
def test_the_map_and_catch_act_inside_compiled_code(cli, compiled):
    code = f"""
inner = model = net(); {compiled}
print(train(model, 4, loud_at=2).get_scale())
with torch.no_grad(), torch.autocast("cpu", torch.float16):
    out = model(torch.ones(1, 32) * 1e6)
print(out.dtype, out.isfinite().all().item())
"""
    assert run(cli, code, "--catch", modules={"3": "fp32"}).stdout.split()[1:] == ["torch.float32", "True"]


def test_the_scale_has_no_floor_unless_the_map_gives_one(cli):
    code = "print(train(net(), 30, gain=1e7).get_scale())"
    assert float(run(cli, code).stdout) < 0.1
    assert float(run(cli, code, "--catch").stdout) < 0.1
    with pytest.warns(UserWarning, match="min_scale"):
        assert float(run(cli, code, scaler={"init_scale": 64, "min_scale": 1}).stdout) == 1


def test_each_fold_frees_the_last_ones_model_and_inherits_its_promotions(cli):
    code = """
gc.disable()
for fold in range(3):
    model = None
    model = net().cuda()
    print(fold and earlier() is not None)
    train(model, 3, loud_at=1 if not fold else None)
    print(dtypes(model))
    earlier = weakref.ref(model)
gc.enable()
"""
    result = run(cli, code, "--catch", "--save-map", "saved.json")
    assert result.stdout.split("\n")[:-1] == ["0", "[4, 2, 2]", "False", "[4, 2, 2]", "False", "[4, 2, 2]"]
    assert saved()["modules"] == {"0": "fp32"}


def test_after_a_resume_the_users_edit_wins_and_promotions_are_kept(cli, caplog):
    code = "model = net(); torch.save(train(model, 3, loud_at={}).state_dict(), 'scaler.pt'); print(dtypes(model))"
    assert run(cli, code.format(1), "--catch", modules={"2": "fp32"}).stdout == "[4, 4, 2]\n"
    for _ in range(2):
        edited = {"modules": {"3": "fp32"}, "scaler": {"min_scale": 0.5}}
        with caplog.at_level(logging.WARNING, "fp16doctor"):
            assert run(cli, code.format(None), "--save-map", "saved.json", **edited).stdout == "[4, 2, 4]\n"
    assert saved()["scaler"]["min_scale"] == 0.5
    assert ("checkpoint's in '2', '3'" in caplog.text, "is kept: '0'" in caplog.text) == (True, True)
    assert run(cli, code.format(None)).stdout == "[4, 2, 4]\n"


def test_it_refuses_to_train_under_a_map_for_inference(cli):
    result = run(cli, "train(net()); open('final.pt', 'w')", mode="inference")
    assert (result.exit_code, "for inference" in result.stderr, Path("final.pt").exists()) == (2, True, False)


def test_saving_the_map_loses_no_entry(cli):
    Path("saved.json").write_text('{"schema": 1, "modules": {"3": "fp32"}}')
    run(cli, "train(net(), 3, loud_at=1)", "--catch", "--save-map", "saved.json")
    assert (saved()["modules"], list(Path().glob("*.bak*"))) == ({"3": "fp32", "0": "fp32"}, [])
    with pytest.warns(UserWarning, match="matches no model"):
        run(cli, "train(net())", "--save-map", "map.json", modules={"Sequential.3": "fp32", "Critic.head": "fp32"})
    assert "Critic.head" in saved("map.json")["modules"]
    Path("saved.json").write_text('{"schema": 1, "modules": {"another.model": "fp32"}}')
    run(cli, "train(net())", "--save-map", "saved.json")
    assert (saved()["modules"], saved("saved.json.bak")["modules"]) == ({}, {"another.model": "fp32"})


def test_a_map_that_cannot_be_saved_does_not_end_the_run(cli, caplog):
    Path("out").mkdir()
    code = "os.rmdir('out'); open('out', 'w'); train(net(), 3, loud_at=1); print('trained')"
    result = run(cli, code, "--catch", "--save-map", "out/saved.json")
    assert (result.exit_code, result.stdout, "could not be saved" in caplog.text) == (0, "trained\n", True)


def test_the_summary_gives_steps_skips_and_promotions(cli):
    last = run(cli, "train(net(), 5, loud_at=1)", "--catch").stderr.splitlines()[-1]
    assert (
        last == "fp16doctor: 5 steps, 1 skipped. The loss scale ended at 64. Catch moved to FP32: module 0 at step 1."
    )


NETWORK = """
import json, torch
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(torch.{weights})
rows, seen = [{{"x": x, "labels": x[:4].argmax()}} for x in torch.randn(96, 16)], []
def loss_of(net, x, labels):
    hidden = net[:2](x.to(torch.{weights}))
    loss = nn.functional.cross_entropy(net[2](hidden).float(), labels)
    seen.append((str(hidden.dtype), loss.item()))
    return loss
class Net({base}):
    def __init__(self):
        super().__init__()
        self.net = net
    def forward(self, x, labels):
        return {{"loss": loss_of(self.net, x, labels)}}
    def training_step(self, batch):
        self.log("loss", loss := self(**batch)["loss"])
        return loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)
"""
FRAMEWORKS = {
    "Trainer": """
from transformers import Trainer, TrainingArguments
options = dict(learning_rate=0.01, logging_steps=2, gradient_accumulation_steps=2, report_to=[], save_strategy="no")
trainer = Trainer(Net(), TrainingArguments("out", num_train_epochs=2, bf16={is_bf16}, **options), train_dataset=rows)
metrics = trainer.train().metrics
assert not any(name.startswith("fp16") for name in metrics)
logged = trainer.state.log_history[0]
""",
    "Accelerate": """
from accelerate import Accelerator
accelerator, model, logged = Accelerator(mixed_precision="bf16" if {is_bf16} else "no"), Net(), None
loader = torch.utils.data.DataLoader(rows, 8)
model, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), loader)
for batch in [*loader, *loader]:
    accelerator.backward(model(**batch)["loss"])
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step(); optimizer.zero_grad()
""",
    "Lightning": """
import csv, lightning as L
logger, precision = L.pytorch.loggers.CSVLogger("logs"), "bf16-mixed" if {is_bf16} else "32-true"
trainer = L.Trainer(max_epochs=2, precision=precision, logger=logger, log_every_n_steps=2, gradient_clip_val=1.0)
trainer.fit(Net(), torch.utils.data.DataLoader(rows, 8))
logged = next(csv.DictReader(open(logger.experiment.metrics_file_path)))
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    "kind", ["FP32", *(pytest.param(one, marks=pytest.mark.long) for one in ("bfloat16", "bfloat16 weights"))]
)
def test_amp_trains_a_frameworks_script_in_fp16_and_logs_the_scale(command, monkeypatch, framework, kind):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def results(kind, *options):
        base = "__import__('lightning').LightningModule" if framework == "Lightning" else "nn.Module"
        source = NETWORK.format(weights="bfloat16" if "weights" in kind else "float32", base=base)
        source += FRAMEWORKS[framework].format(is_bf16=kind != "FP32")
        Path("train.py").write_text(source + "json.dump([seen, logged], open('result.json', 'w'))")
        done = command("run", *options, "train.py")
        assert done.returncode == 0, done.stderr
        return saved("result.json")

    with monkeypatch.context() as patch:
        patch.setenv("FP16DOCTOR", "off")
        wanted, _ = results("FP32")
    got, logged = results(kind, "--amp", "--catch")
    assert ({dtype for dtype, _ in wanted}, {dtype for dtype, _ in got}) == ({"torch.float32"}, {"torch.float16"})
    assert [loss for _, loss in got] == pytest.approx([loss for _, loss in wanted], rel=0.02)
    assert logged is None or (float(logged["fp16/scale"]), float(logged["fp16/promotions"])) == (65536, 0)


HOLDER = """
import copy
class Holder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.online, self.average = model, copy.deepcopy(model).requires_grad_(False)
    def forward(self, x):
        return self.average(x)
model = net(); holder = Holder(model); train(model)
with torch.no_grad(), torch.autocast("cpu", torch.float16):
    print(holder(torch.ones(1, 32)).dtype.itemsize)
print(dtypes(model))
"""
FOLLOWED = {
    "a wrapper and its copy": (HOLDER, "4\n[2, 2, 4]"),
    "a new head": ("train(m := net()); m[3] = nn.Linear(64, 8); train(m); print(dtypes(m))", "[2, 2, 4]"),
    "a head made before": ("h = nn.Linear(64, 8); train(m := net()); m[3] = h; print(dtypes(m))", "[2, 2, 4]"),
    "a lazy layer": ("m = net(); m[3] = nn.LazyLinear(8); train(m); print(dtypes(m))", "[2, 2, 4]"),
    "a check in FP32 first": ("m = net(); m(torch.ones(32)).sum().backward(); train(m); print(dtypes(m))", "[2, 2, 4]"),
}


@pytest.mark.parametrize("kind", FOLLOWED)
def test_the_map_follows_the_network(cli, kind):
    code, wanted = FOLLOWED[kind]
    result = run(cli, code, "--catch", modules={"3": "fp32"})
    assert result.stdout == wanted + "\n", result.output


def test_a_scaler_that_was_pickled_goes_on_from_its_scale_and_serves_catch(cli):
    code = """
import pickle
first = torch.amp.GradScaler("cpu")
first.load_state_dict(first.state_dict() | {"scale": 8.0})
loaded = pickle.loads(pickle.dumps(first))
print(train(model := net(), 3, loud_at=1, scaler=loaded).get_scale(), dtypes(model))
"""
    assert run(cli, code, "--catch", modules={"3": "fp32"}).stdout == "8.0 [4, 2, 4]\n"


def test_the_saved_map_keeps_the_entries_of_a_model_that_only_evaluates(cli):
    given = {"Sequential.3": "fp32", "Teacher.0": "fp32"}
    code = "class Teacher(nn.Sequential): pass\ntrain(net()); dtypes(Teacher(*net()))"
    run(cli, code, "--save-map", "saved.json", modules=given)
    assert saved()["modules"] == given


def test_catch_does_not_blame_the_data_for_nan_that_one_part_hands_to_the_next(cli, caplog):
    code = "m = net(); parts = lambda x: m[3](m[2](m[1](m[0](x)))); parts.parameters = m.parameters"
    run(cli, code + "; train(parts, 4, loud_at=2)", "--catch")
    assert [record.getMessage().partition(".")[0] for record in caplog.records] == ["step 2: module 0 now runs in FP32"]


DELETED = {
    "after training": "train(model)",
    "after training and evaluating": "train(model); dtypes(model)",
    "after it has prepared the data": "model.requires_grad_(False)(torch.ones(1, 32)); dtypes(model)",
}


@pytest.mark.parametrize("when", DELETED)
def test_a_deleted_model_is_freed_at_once(cli, when):
    code = f"""
def main():
    model = net()
    {DELETED[when]}
    weight = weakref.ref(model[0].weight)
    del model
    print(weight() is None)
gc.disable(); main(); gc.enable()
"""
    assert run(cli, code, "--catch", modules={"3": "fp32"}).stdout == "True\n"


def test_catch_cures_a_teacher_that_is_called_before_the_first_step(cli):
    code = """
teacher, student = zoo.loud_net().requires_grad_(False), nn.Linear(8, 8)
both = lambda x: student(teacher(x))
both.parameters = student.parameters
train(both, 3)
"""
    assert "to FP32: module Sequential.0" in run(cli, code, "--catch").stderr


def test_a_prepared_model_is_copied_and_unwrapped_as_under_python(cli):
    code = """
import copy, accelerate
accelerator = accelerate.Accelerator(mixed_precision="fp16")
model, seen = accelerator.prepare(net()), []
model[0].register_forward_hook(lambda module, args, output: seen.append(output.dtype.itemsize))
model[3].register_forward_hook(lambda module, args, output: seen.append(output.dtype.itemsize))
for change in (lambda one: one, copy.deepcopy, lambda one: accelerator.unwrap_model(one, keep_fp32_wrapper=False)):
    change(model)(torch.ones(1, 32))
accelerate.state.AcceleratorState._reset_state(True)
print(seen)
"""
    assert run(cli, code, modules={"3": "fp32"}).stdout == "[2, 4, 2, 4, 4, 4]\n"


def test_nothing_of_ours_is_in_a_state_that_the_script_puts_together_itself(cli):
    code = """
import pickle
class Packed(nn.Sequential):
    def __getstate__(self):
        return 1, self.__dict__
scaler = train(model := Packed(*net()))
print(b"fp16doctor" in pickle.dumps([model, vars(scaler)]), dtypes(model))
"""
    assert run(cli, code, "--catch", modules={"": "fp32", "0": "fp16"}).stdout == "False [2, 4, 4]\n"


def test_torch_is_imported_ahead_of_every_library_that_is_patched(cli, monkeypatch):
    hooked, register = set(), wrapt.register_post_import_hook
    monkeypatch.setattr(wrapt, "register_post_import_hook", lambda hook, name: hooked.add(name) or register(hook, name))
    run(cli, "")
    assert {name.partition(".")[0] for name in hooked} == {"torch", *PATCHED_LIBRARIES}


@pytest.mark.slow
@pytest.mark.parametrize("first", ["torch", "accelerate"])
def test_torch_sees_the_variables_that_the_script_sets_before_it(command, monkeypatch, first):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    start = f"import os; os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '1'; import {first}"
    Path("train.py").write_text(f"{start}{SCRIPT}train(net()); print(torch.get_num_threads())")
    done = command("run", "train.py")
    assert (done.stdout, "2 steps" in done.stderr) == ("1\n", True), done.stderr


def test_the_loss_code_is_fp32_at_every_step_of_a_process_of_its_own(command):
    Path("map.json").write_text('{"schema": 1, "loss": "fp32"}')
    Path("train.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(4, 4)\n"
        "for _ in range(3):\n"
        "    with torch.autocast('cpu', torch.float16):\n"
        "        out = model(torch.ones(2, 4))\n"
        "        print((out @ out.T).dtype)\n"
    )
    assert command("run", "--map", "map.json", "train.py").stdout.split() == ["torch.float32"] * 3


def test_catch_takes_a_teacher_that_joins_the_step_in_inference_mode(cli):
    code = """
student, teacher = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8)), net().eval()
def both(x):
    logits = student(x)
    with torch.inference_mode():
        target = teacher(x)
    return logits - target.clone()
both.parameters = student.parameters
train(both, 4)
"""
    result = run(cli, code, "--catch")
    assert result.exit_code == 0, result.output
