"""Studies shared between real processes, and resumed after one is killed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import optuna
import pytest

from fp16doctor.tuning.storage import open_storage
from tests.zoo import CASES

# The fault gives no usable suggestion, so the tuner must bisect. With STALL set, a process hangs in its fifth trial.
MODEL = """
import os, signal, time, torch
from torch import nn

# A background job, as CI may be, hands down an ignored Ctrl-C.
if os.environ.get("STALL"):
    signal.signal(signal.SIGINT, signal.default_int_handler)

class Layer(nn.Linear):
    def forward(self, x):
        self.was_half = torch.is_autocast_enabled("cpu")
        return x + super().forward(x).tanh() / 4

seen = set()

def build_model():
    return nn.Sequential(*(Layer(8, 8) for _ in range(16)))

def batches():
    while True:
        yield torch.randn(16, 8)

def loss(model, x):
    value = model(x).float().square().mean()
    seen.add(tuple(layer.was_half for layer in model))
    if os.environ.get("STALL") and len(seen) > 4:
        print("stalled", flush=True)
        time.sleep(100)
    time.sleep(float(os.environ.get("PAUSE", 0)))
    if model[3].was_half or model[11].was_half:
        raise RuntimeError("no")
    return value
"""
CURE = {"3": "fp32", "11": "fp32"}


@pytest.fixture(autouse=True)
def _model_file(_in_an_empty_folder):
    Path("model.py").write_text(MODEL)


def start(*options, **environment):
    command = [sys.executable, "-m", "fp16doctor", "tune", "--steps", "2", "--device", "cpu", *options]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def studies(where):
    storage = open_storage(where)
    return [optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)]


def modules(path):
    return json.loads(Path(path).read_text())["modules"]


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
@pytest.mark.slow
def test_a_study_resumes_after_its_process_is_stopped(cli, how, status):
    Path("precision_map.json").write_text("the old map")
    worker = start(STALL="1")
    shown = ""
    while "stalled" not in shown:
        line = worker.stdout.readline()
        assert line, shown
        shown += line
    worker.send_signal(how)
    worker.communicate(timeout=60)
    assert (worker.returncode, Path("precision_map.json").read_text()) == (status, "the old map")

    assert cli("tune", "--steps", 2, "--device", "cpu").exit_code == 0
    (study,) = studies(".fp16doctor/studies.log")
    finished = [trial for trial in study.trials if trial.state.name == "COMPLETE"]
    assert modules("precision_map.json") == CURE
    assert len({tuple(trial.user_attrs["worker"]) for trial in finished}) == 2
    assert len({json.dumps(trial.params) for trial in finished}) == len(finished)


@pytest.mark.parametrize("kind", ["journal", "postgresql"])
@pytest.mark.slow
def test_two_workers_share_a_study_and_write_the_same_map(kind):
    where = "shared.log" if kind == "journal" else os.environ.get("FP16DOCTOR_TEST_DATABASE")
    if where is None:
        pytest.skip("FP16DOCTOR_TEST_DATABASE names no PostgreSQL database")
    workers = [start("--storage", where, "--out", f"{index}.json", PAUSE="0.15") for index in range(2)]
    outputs = [worker.communicate(timeout=200)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], outputs
    assert modules("0.json") == modules("1.json") == CURE
    assert len({tuple(trial.user_attrs["worker"]) for trial in studies(where)[-1].trials}) == 2


@pytest.mark.parametrize(
    ("scheme", "installed", "wanted"),
    [
        ("postgresql", {"psycopg"}, "postgresql+psycopg"),
        ("postgresql", {"psycopg2"}, "postgresql+psycopg2"),
        ("postgres", {"psycopg", "psycopg2"}, "postgresql+psycopg"),
        ("postgresql+pg8000", {"psycopg"}, "postgresql+pg8000"),
        ("sqlite", {"psycopg"}, "sqlite"),
    ],
)
def test_a_postgresql_url_gets_the_driver_that_is_installed(monkeypatch, scheme, installed, wanted):
    monkeypatch.setattr("fp16doctor.tuning.storage.RDBStorage", str)
    monkeypatch.setattr("fp16doctor.tuning.storage.find_spec", lambda name: name if name in installed else None)
    assert open_storage(f"{scheme}:///studies") == f"{wanted}:///studies"


def test_a_study_is_reused_only_for_the_same_file_and_options(cli):
    source = (CASES / "silent_norm.py").read_text()
    sizes = []
    for text, options in (
        (source, []),
        (source, ["--trials", 50]),
        (source, ["--headroom", 8]),
        (source + "# edited", []),
    ):
        Path("model.py").write_text(text)
        assert cli("tune", "--steps", 2, *options).exit_code == 0
        sizes.append([len(study.trials) for study in studies(".fp16doctor/studies.log")])
    assert sizes == [[3], [3], [3, 3], [3, 3, 3]]


def test_a_file_that_is_no_journal_is_left_alone(cli):
    Path("notes.txt").write_text("mine")
    result = cli("tune", "--storage", "notes.txt")
    assert (result.exit_code, Path("notes.txt").read_text()) == (2, "mine")
