import itertools

import pytest
import torch
from torch import nn

import fp16doctor
from fp16doctor.records.scaling import ScalerSettings, ScaleWindow
from fp16doctor.replay.step_runner import Settings
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.tuning.scaler_search import tune_scaler
from fp16doctor.tuning.tuner import Options, tune
from tests import zoo
from tests.tuning.measures import flop_share, worst_gradient_error

CURABLE = [
    name for name, expected in zoo.EXPECTED.items() if "cure" in expected or expected["verdict"] == "needs-scale"
]
# Three batches to search on and three to prove on reach the outlier in rare_batch's sixth.
BRIEFLY = [(name, 3) for name in CURABLE if "steps" not in zoo.EXPECTED[name]]
IN_FULL = [pytest.param(name, zoo.EXPECTED[name].get("steps", 8), marks=pytest.mark.long) for name in CURABLE]


def tune_case(name, steps=8, **options):
    return tune(zoo.workload(name), Settings(steps, device="cpu"), Options(**options))


@pytest.mark.parametrize(("name", "steps"), [*BRIEFLY, *IN_FULL])
def test_a_curable_case_gets_a_faithful_map_as_cheap_as_the_listed_cure_in_few_trials(name, steps):
    result = tune_case(name, steps)
    assert result.trials <= 12
    assert worst_gradient_error(name, result.map, max(steps, 8)) < 0.1
    assert result.fp32_flop_share == pytest.approx(flop_share(name, result.map), abs=0.005)
    assert result.fp32_flop_share <= flop_share(name, {"schema": 1} | zoo.EXPECTED[name].get("cure", {})) + 0.02
    assert set(result.map.reasons) >= set(result.map.modules)


@pytest.mark.parametrize("name", ["attention_logits", "distance_cancels", "eps_rounds_to_zero"])
def test_half_weight_modes_are_tuned_too(name):
    found = tune_case(name, steps=2, mode="master").map
    assert found.mode == "master"
    assert zoo.scan_case(name, found).verdict == "safe"


def test_a_safe_model_gets_an_empty_map_after_one_trial():
    result = tune_case("healthy_convnet", steps=2)
    assert (result.trials, result.map.modules, result.map.loss) == (1, {}, "fp16")


@pytest.mark.whole_scaler_search
def test_the_same_seed_gives_the_same_map():
    assert tune_case("ffn_outlier", steps=2).map == tune_case("ffn_outlier", steps=2).map


def test_a_fault_that_fp32_has_too_gets_no_map():
    result = tune_case("broken_in_fp32")
    assert (result.map, result.trials) == (None, 1)
    assert "FP32 fails too" in result.failure


def test_a_budget_that_ends_before_anything_passes_gives_no_map():
    assert "within 1 trial" in tune_case("ffn_outlier", steps=1, trials=1).failure
    assert "time limit" in tune_case("ffn_outlier", steps=1, timeout=1e-3).failure


def test_pins_hold_and_a_dear_map_gets_a_warning():
    result = fp16doctor.tune(zoo.loud_net(), zoo.data(), zoo.classify, keep_fp32=["1", "4"])
    assert result.map.modules == {"0": "fp32", "0.inner": "fp16", "1": "fp32", "4": "fp32"}
    assert "may no longer pay" in str(result)
    assert fp16doctor.scan(zoo.loud_net(), zoo.data(), zoo.classify, precision_map=result).verdict == "safe"
    assert fp16doctor.tune(zoo.loud_net(), zoo.data(), zoo.classify, keep_fp16="0").map is None


def test_headroom_decides_how_near_the_limit_a_layer_may_run():
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8))
    with torch.no_grad():
        model[0].weight *= 10_000
    maps = [fp16doctor.tune(model, zoo.data(), zoo.classify, headroom=each).map.modules for each in (4, 1)]
    assert maps == [{"0": "fp32"}, {}]


def test_a_fault_that_only_the_unseen_batches_have_widens_the_map():
    batches = ((x * (1e5 if step % 12 == 11 else 1), label) for step, (x, label) in enumerate(zoo.data()))
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8))
    result = fp16doctor.tune(model, batches, zoo.classify)
    assert [(row.stage, row.passed) for row in result.history[:2]] == [("search", True), ("proof", False)]
    assert result.map.modules == {"0": "fp32"}


def test_the_fp32_reference_runs_once_a_batch_however_many_trials_there_are():
    fp32_backwards = itertools.count()

    def loss(model, batch):
        value = zoo.classify(model, batch)
        if not torch.is_autocast_enabled("cpu"):
            value.register_hook(lambda _: (next(fp32_backwards), None)[1])
        return value

    torch.manual_seed(0)
    result = fp16doctor.tune(nn.Sequential(zoo.Loud(), nn.Linear(32, 8)), zoo.data(), loss, steps=4)
    assert (len(result.history), next(fp32_backwards)) == (3, 8)


def test_verify_trains_three_ways_from_one_seed():
    fp32, plain, mapped = tune_case("ffn_outlier", steps=2, verify=12).curves
    assert mapped.losses == pytest.approx(fp32.losses, rel=0.01)
    assert (plain.skipped_steps, mapped.skipped_steps) == (12, 0)


def steps_inside(window, settings):
    """Of 1,000 steps of a real scaler, with a gradient that overflows FP16 above the window."""
    scaler, weight, inside = Scaler(settings, "cpu"), nn.Parameter(torch.zeros(())), 0
    optimizer = torch.optim.SGD([weight], 0.0)
    for _ in range(1000):
        inside += window.min <= scaler.get_scale() <= window.max
        optimizer.zero_grad()
        scaler.scale(weight.half().float() * (60_000 / window.max)).backward()
        scaler.step(optimizer)
        scaler.update()
    return inside


@pytest.mark.whole_scaler_search
@pytest.mark.parametrize("window", [ScaleWindow(2.0**-6, 2.0**8), ScaleWindow(2.0**26, 2.0**50), ScaleWindow(4, 64)])
def test_the_tuned_scaler_beats_the_default_and_is_not_reckless(window):
    settings = tune_scaler(window, [window.max], seed=0)
    assert steps_inside(window, settings) > max(steps_inside(window, ScalerSettings()), 0.97 * 1000)
    assert window.min < settings.init_scale < window.max
    assert settings.min_scale * 16 <= settings.init_scale * 2 <= settings.max_scale / 8
    assert 200 <= settings.growth_interval <= 2000


@pytest.mark.parametrize("seed", range(3))
def test_choices_that_flip_between_equals_are_not_chased(seed):
    result = tune(zoo.workload("tied_matching"), Settings(seed=seed, device="cpu"), Options())
    assert (result.trials, result.map.modules, result.map.loss) == (1, {}, "fp16")


def test_a_proof_that_had_to_reuse_batches_does_not_call_them_unseen():
    results = [fp16doctor.tune(zoo.mlp(), list(zoo.data(count)), zoo.classify, steps=2) for count in (5, 2)]
    assert ["unseen" in str(result) for result in results] == [True, False]
