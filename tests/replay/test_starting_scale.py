"""`scan` and `tune` choose a starting scale by one rule, and `tune` says why its own can differ."""

import fp16doctor
from tests import zoo


def scan_and_tune(weights):
    def loss(model, batch):
        return zoo.classify(model, batch) * batch[2]

    batches = [(*next(zoo.data()), weight) for weight in weights]
    return [command(zoo.mlp(), batches, loss, steps=1) for command in (fp16doctor.scan, fp16doctor.tune)]


def test_on_like_batches_the_map_starts_where_the_scan_suggests():
    report, tuning = scan_and_tune([100, 100])
    assert tuning.map.scaler.init_scale == report.loss_scale.suggested < 65_536


def test_a_larger_gradient_in_the_proof_lowers_the_start_and_tune_says_so():
    report, tuning = scan_and_tune([100, 200])
    assert tuning.map.scaler.init_scale == report.loss_scale.suggested / 2
    shown = " ".join(repr(tuning).split())
    assert f"to {report.loss_scale.max / 2:,.0f} keep gradients faithful under this map" in shown
    assert "A scan sees fewer batches" in shown
