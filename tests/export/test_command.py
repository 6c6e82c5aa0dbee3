import json
import shlex
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fp16doctor.export import folder
from tests import zoo

NET = """
import torch
from torch import nn

def build_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.LayerNorm(16), nn.Linear(16, 24))
    # FP16 cannot hold even this weight.
    model[0].weight.data *= 1e6
    return model
"""
MODEL_FILE = f"""{NET}
def batches():
    while True:
        yield torch.randn(8, 16)

def infer(model, batch):
    return model(batch)
"""
SCRIPT = f"""{NET}
model = build_model().cuda().half().eval()
for _ in range(6):
    with torch.no_grad():
        print(model(torch.randn(8, 16).cuda().half()).argmax(-1))
    open("results.txt", "w").close()
"""


@pytest.fixture(autouse=True)
def _files(_in_an_empty_folder):
    Path("model.py").write_text(MODEL_FILE)
    Path("generate.py").write_text(SCRIPT)


def files():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def said(result):
    return " ".join(result.output.split())


@torch.no_grad()
def error_of(out):
    exec(NET, names := {})
    model, batch = names["build_model"](), torch.randn(8, 16)
    wanted = model(batch)
    model.half().load_state_dict(safetensors.torch.load_file(Path(out, "model.safetensors")))
    return ((model(batch.half()) - wanted).norm() / wanted.norm()).item()


def test_a_scan_says_that_export_would_work_and_a_bare_export_does(cli):
    assert cli("scan", "model.py", "--mode", "inference", "--steps", 2, "--json", "scan.json").exit_code == 1
    assert json.loads(Path("scan.json").read_text())["run"]["can_export"] is True
    result = cli("export", "--out", "deep/out", "--json", "export.json")
    assert result.exit_code == 0
    assert result.stdout.startswith("exported")
    assert error_of("deep/out") < 0.005
    assert sorted(path.name for path in Path("deep/out").iterdir()) == ["README.md", "model.safetensors"]
    assert json.loads(Path("export.json").read_text())["exponents"]["0.weight"] < 0


def test_attention_scores_are_refused_with_the_op_that_holds_them(cli):
    case, before = zoo.ROOT / "tests" / "cases" / "attention_logits.py", files()
    result = cli("export", case, "--out", "deep/out", "--steps", 1)
    assert result.exit_code == 1
    assert "bmm in module blocks.2.attn" in said(result)
    assert "Held by _softmax" in said(result)
    assert files() == before
    command = shlex.split(result.stdout.splitlines()[-1])
    assert command == ["fp16doctor", "scan", "--mode", "inference", "--steps", "1", str(case)]
    cli(*command[1:], "--json", "scan.json")
    assert json.loads(Path("scan.json").read_text())["run"]["can_export"] is False


def test_it_works_bare_after_scanning_and_tuning_a_script(cli):
    sampling = SCRIPT.replace("1e6", "1e5").replace("argmax(-1)", "softmax(-1).multinomial(1)")
    Path("generate.py").write_text(sampling)
    assert cli("scan", "generate.py", "--mode", "inference", "--steps", 2, "--json", "scan.json").exit_code == 1
    assert json.loads(Path("scan.json").read_text())["run"]["can_export"] is True
    assert cli("tune").exit_code == 0
    assert cli("export", "--out", "out").exit_code == 0
    assert error_of("out") < 0.005


def test_a_scripts_writes_are_held_back_and_its_secrets_stay_out(command):
    Path("generate.py").write_text(SCRIPT.replace("no_grad", "inference_mode"))
    Path("out").mkdir()
    result = command("export", "generate.py", "--out", "out", "--", "--hub-token", "sesame-1234567")
    assert result.returncode == 0, result.stderr
    assert error_of("out") < 0.005
    assert sorted(path.name for path in Path().iterdir()) == ["generate.py", "model.py", "out"]
    card = Path("out/README.md").read_text()
    assert "sesame" not in card + result.stdout
    assert "generate.py" not in card
    assert "`0.weight`" in card
    assert Path("out/model.safetensors").stat().st_mode == Path("out/README.md").stat().st_mode


@pytest.mark.slow
def test_a_script_is_exported_from_a_card(cards):
    done = cards(1).command("export", "generate.py", "--out", "out")
    assert "(simulated)" in done.stdout, done.stderr
    assert error_of("out") < 0.005


def test_each_of_a_scripts_models_gets_a_folder(cli):
    second = "\nhead = nn.Linear(24, 32).cuda().half()\nhead(model(torch.randn(8, 16).cuda().half()))\n"
    Path("generate.py").write_text(SCRIPT + second)
    assert cli("export", "generate.py", "--out", "out").exit_code == 0
    assert error_of("out/Sequential") < 0.005
    assert set(safetensors.torch.load_file("out/Linear/model.safetensors")) == {"weight", "bias"}


def test_a_late_model_is_followed_through_all_the_parts_that_a_method_calls(cli):
    pipeline = """
first, last = nn.Linear(16, 16).cuda().half(), nn.Sequential(nn.Linear(16, 16), build_model()).cuda().half()
for _ in range(9):
    x = first(torch.randn(8, 16).cuda().half())
last[1](last[0](x))
"""
    Path("generate.py").write_text(NET + pipeline)
    assert "1.0.weight" in said(cli("export", "generate.py", "--out", "out", "--steps", 1))
    assert safetensors.torch.load_file("out/Sequential/model.safetensors")["1.0.weight"].isfinite().all()


def test_a_training_script_gives_its_first_weights_and_says_so(cli):
    loop = """
model = build_model()
optimizer = torch.optim.SGD(model.parameters(), 1.0)
for _ in range(9):
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
"""
    Path("train.py").write_text(NET + loop)
    assert "The script trains" in said(cli("export", "train.py", "--out", "out", "--steps", 2))
    assert error_of("out") < 0.005


def test_a_failure_while_writing_leaves_nothing(cli, monkeypatch):
    def reloaded(model, out):
        assert (out / "model.safetensors").exists()
        raise OSError("No space left on device")

    monkeypatch.setattr(folder, "reloaded", reloaded)
    before, result = files(), cli("export", "model.py", "--out", "out", "--steps", 1)
    assert "No space left" in said(result)
    assert (result.exit_code, files()) == (3, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.py", "--out", "full"], "not an empty folder"),
        (["model.py", "--out", "model.py"], "not an empty folder"),
        (["model.py", "--out", "model.py/out"], "not a folder that you can write to"),
        (["full", "--out", "full/out"], "source model's folder"),
        (["model.py", "--out", "out", "--json", "model.py"], "overwrite"),
        (["--out", "out"], "Nothing has been scanned"),
        (["missing.py", "--out", "out"], "missing.py"),
        (["hf:any/model", "--load-in-4bit", "--out", "out"], "Quantised weights"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(cli, arguments, message):
    Path("full").mkdir()
    Path("full/config.json").write_text("{}")
    before, result = files(), cli("export", *arguments)
    assert message in said(result)
    assert (result.exit_code, files()) == (2, before)


def test_an_overflow_in_the_last_of_a_scripts_many_outputs_is_not_exported(cli):
    Path("heads.py").write_text("""
import torch

class Heads(torch.nn.ModuleList):
    def forward(self, x):
        return [head(x) for head in self]

model = Heads(torch.nn.Linear(16, 24) for _ in range(9))
model[8].weight.data *= 1e5
model.cuda().half().eval()
for _ in range(6):
    with torch.no_grad():
        print(model(torch.randn(8, 16).cuda().half()))
""")
    assert cli("export", "heads.py", "--out", "out", "--steps", 2).exit_code == 1
    assert not Path("out").exists()
