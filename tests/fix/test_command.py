"""How `fix` treats the user's files, and what it refuses."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fp16doctor.errors import InputError
from fp16doctor.fix import patch
from fp16doctor.fix.survey import Survey
from tests.zoo import CASES

LAYERS = '''\
# -*- coding: latin-1 -*-
"""Café."""
import torch
class Scores(torch.nn.Module):
\tdef forward(self, h):
\t\t# Größe
\t\treturn torch.bmm(h[None],   # rows
\t\t                 h.T[None]).float().tanh()[0]'''
MODEL = """\
import torch
from my_layers import Scores

def build_model():
    first = torch.nn.Linear(16, 16)
    first.weight.data *= 500
    return torch.nn.Sequential(first, Scores())

def batches():
    return [torch.randn(8, 16) for _ in range(2)]

def loss(model, x):
    return model(x).mean() + model[0](x).float().mean()
"""
NORM = """\
import torch
class Scores(torch.nn.Module):
    def forward(self, h):
        return h / (h * h).mean(-1, keepdim=True).sqrt()
"""


def scanned(cli, name="silent_norm"):
    shutil.copy(CASES / f"{name}.py", "model.py")
    cli("scan", "model.py", "--steps", 1)
    return Path("model.py").read_bytes()


def test_fix_writes_nothing_until_asked_and_then_has_nothing_to_do(cli):
    before = scanned(cli)
    shown = cli("fix")
    assert (shown.exit_code, Path("model.py").read_bytes()) == (0, before)
    assert shown.stdout.rstrip().endswith("fp16doctor fix --apply")
    assert cli("fix", "--apply").exit_code == 0
    assert b"fp16doctor" not in (after := Path("model.py").read_bytes()) != before
    again = cli("fix", "--apply")
    assert (again.exit_code, again.stdout.split("  ")[0], Path("model.py").read_bytes()) == (0, "nothing to do", after)
    assert cli("scan", "model.py", "--steps", 2).stdout.startswith("safe")


def test_a_file_that_has_changed_since_the_scan_is_refused(cli):
    edited = scanned(cli) + b"# more\n"
    Path("model.py").write_bytes(edited)
    result = cli("fix", "--apply")
    assert (result.exit_code, Path("model.py").read_bytes()) == (2, edited)
    assert "model.py has changed since the scan" in result.stderr


def test_fix_needs_a_scan(cli):
    result = cli("fix")
    assert result.exit_code == 2
    assert "fp16doctor scan" in result.stderr


def test_a_report_marks_what_fix_can_try(cli):
    shutil.copy(CASES / "silent_norm.py", "model.py")
    assert "[*]" in cli("scan", "model.py", "--steps", 1).stdout.split("model.py:")[0]
    shutil.copy(CASES / "broken_in_fp32.py", "model.py")
    assert "[*]" not in cli("scan", "model.py", "--steps", 1).stdout


@pytest.mark.slow
def test_git_applies_the_diff_of_an_imported_file_with_its_encoding_tabs_and_line_ends(command):
    layers = Path("my_layers.py")
    layers.write_bytes(original := LAYERS.replace("\n", "\r\n").encode("latin-1"))
    Path("model.py").write_text(MODEL)
    command("scan", "model.py", "--steps", 1, "--allow-writes", ".")
    shown = command("fix", text=False)
    assert (shown.returncode, layers.read_bytes()) == (0, original)
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=shown.stdout, check=True)
    assert layers.read_bytes().decode("latin-1").split("\r\n")[5:] == [
        "\t\t# Größe",
        "\t\twith torch.autocast(h.device.type, enabled=False):",
        "\t\t\treturn torch.bmm(h[None].float(),   # rows",
        "\t\t\t                 h.T[None].float()).float().tanh()[0]",
    ]


@pytest.mark.slow
def test_a_librarys_fault_gives_a_patch_to_send_upstream_and_is_never_written(command):
    (library := Path("env/site-packages/my_layers.py")).parent.mkdir(parents=True)
    library.write_text(NORM)
    Path("model.py").write_text(MODEL)
    environment = os.environ | {
        "PYTHONPATH": f"{library.parent.absolute()}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    }
    command("scan", "model.py", "--steps", 1, env=environment)
    result = command("fix", "--apply", env=environment)
    assert (result.returncode, library.read_text(), Path("model.py").read_text()) == (1, NORM, MODEL)
    assert "--- a/my_layers.py" in result.stdout
    assert "upstream" in result.stdout
    assert result.stdout.rstrip().endswith("fp16doctor tune")


def test_if_one_file_cannot_be_replaced_none_is(monkeypatch):
    for name in ("a.py", "b.py"):
        Path(name).write_bytes(b"old")
    stock = Path.replace

    def replace(draft, target):
        if target.endswith("b.py"):
            raise OSError("No space left on device")
        return stock(draft, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(OSError, match="No space"):
        patch.write({str(Path(name).absolute()): (b"old", b"new") for name in ("a.py", "b.py")})
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"a.py": b"old", "b.py": b"old"}


def test_a_written_file_keeps_its_mode_and_one_that_was_edited_meanwhile_is_refused():
    (file := Path("a.py").absolute()).write_bytes(b"old")
    file.chmod(0o750)
    patch.write({str(file): (b"old", b"new")})
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"new", 0o750)
    with pytest.raises(InputError, match="changed"):
        patch.write({str(file): (b"old", b"newer")})


def test_an_edit_that_the_user_saves_during_the_search_is_not_overwritten(cli, monkeypatch):
    edited, run = scanned(cli) + b"# more\n", Survey._run

    def run_while_the_user_saves(survey):
        Path("model.py").write_bytes(edited)
        return run(survey)

    monkeypatch.setattr(Survey, "_run", run_while_the_user_saves)
    result = cli("fix", "--apply")
    assert (result.exit_code, Path("model.py").read_bytes()) == (2, edited)
    assert "changed while the patch was being proved" in " ".join(result.stderr.split())
