import pytest
import torch
from torch import nn

from fp16doctor.bench import device
from fp16doctor.bench.advice import recommend
from fp16doctor.records.timing import Facts, Timing
from fp16doctor.runtime.hardware import slow_fp16_reason

FAST = Facts("a card with tensor cores", matmul_ratio=0.2)


def rows(**by_mode):
    return [
        Timing(mode.replace("_", "-"), size, ms, 0.01 * ms)
        for mode, times in by_mode.items()
        for size, ms in times.items()
    ]


@pytest.mark.parametrize(
    ("card", "capability", "fp32", "fp16", "reason"),
    [
        ("GeForce GTX 1080 Ti", (6, 1), 9.0, 16.2, "no tensor cores"),
        ("Tesla T4", (7, 5), 12.8, 13.6, "too small to repay"),
    ],
)
def test_the_published_timings_mean_stay_in_fp32_each_for_its_own_reason(
    monkeypatch, card, capability, fp32, fp16, reason
):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    facts = Facts(card, no_fast_fp16=slow_fp16_reason(torch.device("cuda")))
    advice = recommend(rows(fp32={32: fp32 * 1000}, autocast={32: fp16 * 1000}), facts)
    assert advice.mode == "fp32"
    assert f"{fp16 / fp32:.2f}× as long" in advice.summary
    assert [reason in each for each in advice.reasons] == [True]


def test_it_says_from_which_batch_size_and_by_how_much():
    advice = recommend(rows(fp32={1: 10, 8: 11, 64: 60, 256: 240}, autocast={1: 13, 8: 13, 64: 30, 256: 80}), FAST)
    assert (advice.mode, advice.from_batch_size, advice.speedup) == ("autocast", 64, 3)
    assert "launch-bound" in advice.reasons[0]


def test_a_difference_within_the_noise_is_a_tie():
    advice = recommend([Timing("fp32", 8, 100, 8), Timing("autocast", 8, 90, 8)], FAST)
    assert (advice.mode, "ties" in advice.summary) == ("fp32", True)


def test_noise_at_the_largest_size_does_not_hide_a_clear_win_but_a_loss_there_does():
    small = rows(fp32={8: 100}, bf16={8: 60})
    assert recommend([*small, Timing("fp32", 32, 400, 150), Timing("bf16", 32, 250, 90)], FAST).mode == "bf16"
    assert recommend([*small, *rows(fp32={32: 400}, bf16={32: 500})], FAST).mode == "fp32"


def test_bfloat16_wins_a_tie_with_fp16_as_it_needs_no_map():
    assert recommend(rows(fp32={8: 100}, bf16={8: 51}, autocast={8: 50}), FAST).mode == "bf16"


def test_a_fast_mode_that_is_not_safe_is_never_recommended():
    assert recommend(rows(fp32={8: 100}, autocast={8: 40}, map={8: 60}), FAST).mode == "map"
    assert recommend([*rows(fp32={8: 100}), Timing("autocast", 8, 40, 1, finite=False)], FAST).mode == "fp32"
    assert recommend(rows(fp32={8: 100}, autocast={8: 40}), Facts("card", 0.2, wrong_answers=("wrong",))).mode == "fp32"


def test_a_mode_that_fits_wins_where_fp32_does_not():
    results = [Timing("fp32", 8, status="out-of-memory"), *rows(memory_efficient={8: 50})]
    assert recommend(results, FAST).mode == "memory-efficient"


def test_loading_time_and_odd_dimensions_are_named():
    facts = Facts("card", 0.2, loading_share=0.6, misaligned=device.misaligned(nn.Sequential(nn.Linear(768, 50257))))
    reasons = " ".join(recommend(rows(fp32={8: 100}, autocast={8: 100}), facts).reasons)
    assert all(words in reasons for words in ("0: out_features is 50257", "50264", "takes 60% of a step"))


def test_cudnn_switched_off_is_named():
    with torch.backends.cudnn.flags(enabled=False):
        assert "cuDNN" in device.build_problems()[0]


def test_a_device_whose_fp16_convolution_is_wrong_is_found_out(monkeypatch):
    assert device.wrong_answers(torch.device("cpu")) == ()
    stock = nn.functional.conv2d
    monkeypatch.setattr(
        nn.functional, "conv2d", lambda x, w: stock(x, w) * (torch.nan if x.dtype == torch.float16 else 1)
    )
    assert device.wrong_answers(torch.device("cpu")) == ("its FP16 convolution gives wrong answers",)
