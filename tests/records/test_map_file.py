import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fp16doctor
from fp16doctor import InputError, PrecisionMap
from fp16doctor.records.map_file import MOST_BYTES
from fp16doctor.records.scaling import ScalerSettings

CLEAN = '{\n"schema": 1,\n"loss": "fp32",\n"modules": {"a.b": "fp32"}\n}\n'


def load(content):
    Path("map.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return fp16doctor.load("map.json")


def test_only_the_schema_is_required_and_the_scaler_defaults_to_gradscalers():
    found = load('{"schema": 1}')
    assert (found.mode, found.loss, found.modules) == ("autocast", "fp16", {})
    assert found.scaler == ScalerSettings(65536, 2, 0.5, 2000, 1, 2.0**-126, None)
    assert load('{"schema": 1, "mode": "master"}').loss == "fp32"


@pytest.mark.parametrize(
    "edited",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("fp32", "FP32"),
        CLEAN.replace("fp32", "torch.float32"),
    ],
)
def test_a_map_as_people_save_it_loads_as_the_clean_one_does(edited):
    assert load(edited) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ('{"schema": 1,\n}', "map.json:2:1: not valid JSON"),
        ('{"schema": 1 // mine\n}', "no comments"),
        ('```json\n{"schema": 1}\n```', "Remove the code fence"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("[]", "JSON object"),
        ("{}", '"schema" is missing'),
        ('{"schema": true}', "must be the number 1"),
        ('{"schema": 3, "new": 1}', "Upgrade"),
        ('{"schema": 1, "moduels": {}}', "Did you mean 'modules'"),
        ('{"schema": 1, "modules": {"a": "fp32", "a": "fp16"}}', "'a' is given twice"),
        ('{"schema": 1, "modules": {"a": "bf16"}}', "module 'a' is 'bf16'"),
        ('{"schema": 1, "scaler": {"init_scal": 4}}', "Did you mean 'init_scale'"),
        ('{"schema": 1, "scaler": {"init_scale": NaN}}', "NaN"),
        ('{"schema": 1, "scaler": {"init_scale": "4"}}', "without quotes"),
        ('{"schema": 1, "scaler": {"growth_interval": 1e999}}', "whole number"),
        ('{"schema": 1, "scaler": {"init_scale": 8, "max_scale": 4}}', "init_scale <= max_scale"),
        ('{"schema": 1, "measured": {"a": ' + "[" * 9 + "]" * 9 + "}}", "limit of 8"),
        pytest.param("[" * 100_000, "limit of 8", id="very deep"),
        pytest.param(" " * (MOST_BYTES + 1), "larger than the limit", id="very large"),
    ],
)
def test_a_bad_map_gets_a_message_with_the_cause(content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(content)


powers = st.integers(-20, 60).map(lambda exponent: 2.0**exponent)
scalers = (
    st.lists(powers, min_size=3, max_size=3)
    .map(sorted)
    .flatmap(
        lambda scales: st.builds(
            ScalerSettings,
            st.just(scales[1]),
            st.floats(1.01, 16),
            st.floats(0.01, 0.99),
            st.integers(1, 10**6),
            st.integers(1, 9),
            st.just(scales[0]),
            st.sampled_from([None, scales[2]]),
        )
    )
)
precisions = st.sampled_from(["fp16", "fp32"])
modes = st.sampled_from(["autocast", "master", "memory-efficient"])


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.builds(
        PrecisionMap,
        modes,
        precisions,
        st.dictionaries(st.text(), precisions),
        scalers,
        st.dictionaries(st.text(), st.text()),
    )
)
def test_any_map_survives_a_round_trip(original):
    original.save("map.json")
    assert fp16doctor.load("map.json") == original


def test_a_failed_save_leaves_the_old_map_whole_and_no_litter(monkeypatch):
    PrecisionMap(modules={"old": "fp32"}).save("map.json")

    def disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        PrecisionMap().save("map.json")
    assert json.loads(Path("map.json").read_text())["modules"] == {"old": "fp32"}
    assert [path.name for path in Path().iterdir()] == ["map.json"]
