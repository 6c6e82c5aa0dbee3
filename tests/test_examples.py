"""The README's commands and every example, run as a user runs them."""

import functools
import json
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.export.test_command import MODEL_FILE
from tests.zoo import ROOT

EXAMPLES = ROOT / "examples"
README = (ROOT / "README.md").read_text(encoding="utf-8")
OVERFLOWING_SCRIPT = """
import torch

class Scores(torch.nn.Linear):
    def forward(self, x):
        h = super().forward(x) * 300
        return h @ h.T

torch.manual_seed(0)
model, scaler = Scores(16, 16).cuda(), torch.amp.GradScaler()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(12):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = (model(torch.randn(8, 16).cuda()).float() / 1e5).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print(loss.item())
"""


def run(*command, status=0, **options):
    result = subprocess.run([str(each) for each in command], capture_output=True, text=True, check=False, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


@pytest.fixture
def checkout():
    """A copy of the project's own files, in a repository of its own."""
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    for name in (name for name in listed if (ROOT / name).is_file()):
        Path("checkout", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("checkout", name))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *arguments, cwd="checkout")
    return Path("checkout").resolve()


def lend_packages(environment):
    """Make a virtual environment in which pip finds this one's packages already installed."""
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))


@pytest.mark.slow
@pytest.mark.parametrize("packages", ["lent", pytest.param("downloaded", marks=pytest.mark.long)])
def test_the_readmes_demo_sets_itself_up_and_cures_the_example(checkout, packages):
    if packages == "lent":
        lend_packages(checkout / ".venv")
    (command,) = re.findall(r"^examples/\S+\.sh", README, re.MULTILINE)
    shown = run(checkout / command)
    assert re.search(r"error OV001 .* blocks\.1\.attn", shown)
    assert "plain FP16:   loss nan -> nan" in shown
    first, last = map(float, re.search(r"with the map: loss (\S+) -> (\S+)", shown).groups())
    assert last < first / 4


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_finds_and_cures_faults_outside_the_checkout(checkout, form):
    source = f"git+{checkout.as_uri()}"
    if form == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", checkout)
        (source,) = Path("wheels").glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", "site", source)
    shutil.rmtree(checkout)
    installed = {"env": os.environ | {"PYTHONPATH": str(Path("site").resolve())}}
    assert "/site/" in python("-c", "import fp16doctor; print(fp16doctor.__file__)", **installed)
    assert sorted(path.name for path in Path("site").iterdir() if "-info" not in path.name) == ["bin", "fp16doctor"]
    assert len(list(Path("site/fp16doctor/rules").glob("*.toml"))) == len(list((ROOT / "rules").glob("*.toml")))
    run("site/bin/fp16doctor", "init", **installed)
    Path("train.py").write_text(OVERFLOWING_SCRIPT)
    Path("net.py").write_text(MODEL_FILE)
    doctor = functools.partial(run, "site/bin/fp16doctor", **installed)
    assert "OV001" in doctor("scan", "train.py", "--steps", 2, "--html", "a.html", status=1)
    assert doctor("fix").startswith("cured")
    doctor("tune")
    assert math.isfinite(float(doctor("run", "--map", "precision_map.json", "train.py")))
    assert doctor("export", "net.py", "--out", "out").startswith("exported")


@pytest.mark.filterwarnings("ignore:.*FP16 will be slower")
def test_the_readmes_loop_runs_as_printed(cli):
    cli("init")
    cli("tune", "--steps", 2)
    (loop,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    setup = "import itertools\nmodel = build_model()\noptimizer, loss_fn = build_optimizer(model), loss\n"
    exec(Path("model.py").read_text() + setup + "data = itertools.islice(batches(), 3)\n" + loop, names)
    assert names["precision"].stats()["steps"] == 3


@pytest.mark.slow
def test_the_readmes_diff_is_what_fix_prints(cli):
    cli("scan", shutil.copy(EXAMPLES / "quickstart.py", "."), "--steps", 2)
    (diff,) = re.findall(r"```diff\n(.*?)```", README, re.DOTALL)
    assert diff in cli("fix").stdout


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))])
def test_the_manuals_links_files_and_options_exist(cli, page):
    text = (ROOT / page).read_text(encoding="utf-8")
    links = [(ROOT / page).parent / link for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)]
    files = [ROOT / name for name in re.findall(r"\b(?:examples|benchmarks|tests)/[\w/]+\.(?:py|sh)", text)]
    assert [path for path in links + files if not path.exists()] == []
    for command, arguments in re.findall(
        r"fp16doctor (scan|tune|fix|export|bench|watch|run|rules|init)\b([^\n`#]*)", text
    ):
        known = cli(command, "--help").stdout
        assert [
            option for option in re.findall(r"--[\w-]+", arguments.split("train.py")[0]) if option not in known
        ] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["with_trainer", "with_accelerate", "with_lightning"])
def test_each_trainer_example_catches_the_fault_and_goes_on(name):
    stats = json.loads(python(EXAMPLES / f"{name}.py").splitlines()[-1].replace("'", '"'))
    assert (stats["steps"], stats["promotions"]) == (30, 1)
    assert stats["skipped_steps"] <= 3


@pytest.mark.slow
def test_the_bench_example_ends_in_a_recommendation(cli):
    cli("bench", EXAMPLES / "transformer_base.py", "--batch-sizes", 1, "--timeout", 30, "--json", "bench.json")
    result = json.loads(Path("bench.json").read_text())
    assert result["results"][0]["step_ms"] > 0
    if result["device"]["no_fast_fp16"]:
        assert result["recommendation"]["mode"] in ("fp32", "bf16")
        assert result["device"]["no_fast_fp16"] in result["recommendation"]["reasons"][0]


@pytest.mark.slow
def test_the_notebook_captures_a_loop_and_cures_it():
    import nbclient
    import nbformat

    shutil.copy(EXAMPLES / "quickstart.py", ".")
    notebook = nbclient.execute(nbformat.read(EXAMPLES / "notebook.ipynb", 4), timeout=300)
    scanned, tuned, trained = (cell.outputs[-1] for cell in notebook.cells if cell.get("outputs"))
    assert scanned.data["text/plain"].startswith("broken")
    assert "blocks.1.attn" in tuned.data["text/plain"]
    assert float(trained.text.split()[1]) < 2
