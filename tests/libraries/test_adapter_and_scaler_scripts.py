"""Scripts for PEFT, bitsandbytes and ShardedGradScaler, through scan, tune and run, each in processes of its own."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

SCRIPTS = Path(__file__).parent / "scripts"
# Each script, and the layer that its --overflow makes overflow.
FAULTY = {
    "peft_lora": "model.layers.1.mlp.down_proj",
    "bitsandbytes_4bit": "model.layers.1.mlp.down_proj",
    "bitsandbytes_8bit": "model.layers.1.mlp.down_proj",
    "bitsandbytes_optimizer": "1",
    "sharded_scaler": "1",
}


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def printed(done, label):
    assert done.returncode == 0, done.stderr[-3000:]
    lines = [line.split() for line in done.stdout.splitlines() if line.startswith(label)]
    return [float(word) for words in lines for word in words[1:]]


def scanned(command, *arguments):
    done = command("scan", "--steps", 2, "--json", "report.json", *arguments)
    assert done.returncode in (0, 1), done.stderr[-3000:]
    return json.loads(Path("report.json").read_text())


def tuned(command, *arguments):
    done = command("tune", "--steps", 2, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return json.loads(Path("precision_map.json").read_text())


@pytest.mark.parametrize("name", FAULTY)
def test_a_healthy_script_is_safe_needs_no_entry_and_gives_its_own_losses(command, name):
    script = SCRIPTS / f"{name}.py"
    report = scanned(command, script)
    assert report["verdict"] == "safe", report["findings"]
    assert tuned(command, script)["modules"] == {}
    plain = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    losses = printed(command("run", "--map", "precision_map.json", script), "losses")
    assert len(losses) == 12
    assert losses == pytest.approx(printed(plain, "losses"), rel=0.01)


@pytest.mark.parametrize("name", FAULTY)
def test_a_planted_overflow_is_named_and_cured(command, name):
    script = SCRIPTS / f"{name}.py"
    report = scanned(command, script, "--", "--overflow")
    first = report["findings"][0]
    assert (report["verdict"], first["code"][:2], first["module"]) == ("broken", "OV", FAULTY[name])
    assert tuned(command, script, "--", "--overflow")["modules"] == {FAULTY[name]: "fp32"}
    done = command("run", "--map", "precision_map.json", script, "--overflow")
    losses = printed(done, "losses")
    assert all(map(math.isfinite, losses + printed(done, "merged")))
    assert min(losses[-3:]) < losses[0]
