"""What earlier releases stored must open whole. Add files to tests/stored for a new format, and change none."""

import json
import shutil

import optuna

import fp16doctor
from fp16doctor.tuning.sampler import outcome_of
from fp16doctor.tuning.storage import open_storage
from tests import zoo

STORED = zoo.ROOT / "tests" / "stored"


def test_a_map_of_format_1():
    assert fp16doctor.load(STORED / "map-1.json").to_dict() == json.loads((STORED / "map-1.json").read_text())


def test_runtime_state_of_format_1(apply):
    precision, saved = apply(zoo.loud_net(), catch=True), json.loads((STORED / "state-1.json").read_text())
    precision.load_state_dict(saved)
    assert precision.stats() == {"scale": 512, "steps": 5, "skipped_steps": 1, "promotions": 1}
    assert precision.map.modules == {"0": "fp32", "0.inner": "fp16"}
    assert precision.state_dict()["scaler"]["fp16doctor"]["settings"]["hysteresis"] == 2


def test_a_study_of_format_1():
    storage = open_storage(shutil.copy(STORED / "study-1.log", "study.log"))
    (name,) = optuna.get_all_study_names(storage)
    outcomes = [outcome_of(trial) for trial in optuna.load_study(study_name=name, storage=storage).trials]
    assert [outcome.passed for outcome in outcomes] == [False, True, True]
    assert outcomes[0].leads[0].switches == {"0"}
