"""In each mode, a faulty case is edited as its first finding says, and must then be `safe`."""
# ruff: noqa: E501 (one cure a line)

import re
from typing import NamedTuple

import pytest

from fp16doctor.diagnosis.engine import diagnose
from fp16doctor.diagnosis.selection import choose
from fp16doctor.records.map_file import parse
from fp16doctor.replay.step_runner import Settings
from fp16doctor.scanning.scan import profile
from fp16doctor.workload import sources
from tests.zoo import CASES

ALL = ("autocast", "master", "inference")
AUTOCAST = ("autocast",)
HALVED = ("master", "inference")
# With master weights the loss code is FP32, and has no fault.
HALF_LOSS = ("autocast", "inference")
TRAINING = ("autocast", "master")
NO_AUTOCAST = "with torch.autocast('cpu', enabled=False): "


class Cure(NamedTuple):
    """In these modes the case's first fix matches `advice`, and `edits` follow it: each old text with its new one."""

    case: str
    modes: tuple[str, ...]
    advice: str
    edits: dict[str, str]


def cast_back(returned, like="x"):
    return {f"return {returned}": f"return ({returned}).to({like}.dtype)"}


WIDE_POWER = {"(x * x).mean": "(x.float() * x.float()).mean"}
WIDE_VARIANCE = {"x = x + 40": "h = x; x = (x + 40).float()"}
WIDE_ACTION = {"(x * 4).tanh()": "(x.float() * 4).tanh()"}
WIDE_TOTALS = {"zeros_like(x[:1])": "zeros_like(x[:1]).float()", "weights)": "weights.float())"}
WIDE_SUMS = {"index = group": "x, h = h, h.float(); index = group"}
LATE_SPREAD = {"1e-12).to(h.dtype)": "1e-12)"}
LATE_STEPS = {"5000).to(x.dtype)": "5000)"}
WIDE_EPS = {"keepdim=True) + 1e-12": "keepdim=True).float() + 1e-12"}
WIDE_DIVIDEND = {"(h * 3000) /": "(h * 3000).float() /"}
CURES = [
    Cure("attention_logits", ALL, "scaled_dot_product_attention", {"scores = q @ k.transpose(-1, -2)": "pass", "(scores / q.shape[-1] ** 0.5).softmax(-1) @ v": "F.scaled_dot_product_attention(q, k, v)"}),
    Cure("gram_matrix", HALF_LOSS, "scale an operand", {"bmm(flat,": "bmm(flat / flat.shape[-1],", ") / flat.shape[-1] ": ") "}),
    Cure("mask_constant", ALL, "finfo", {"-1e9)": "torch.finfo(scores.dtype).min)"}),
    Cure("where_scalar", ALL, "finfo", {"-1e9)": "torch.finfo(h.dtype).min)"}),
    Cure("mask_added_twice", ALL, "Combine the masks", {"scores + hidden + silent": "scores.masked_fill((hidden < 0) | (silent < 0), torch.finfo(scores.dtype).min)"}),
    Cure("focal_loss", HALF_LOSS, "from logits", {"torch.log(p + 1e-8)": "nn.LogSigmoid()(model(x))", "torch.log(1 - p + 1e-8)": "nn.LogSigmoid()(-model(x))"}),
    Cure("softmax_log", HALF_LOSS, "from logits", {"p.log()": "logits.log_softmax(-1)"}),
    Cure("bce_after_sigmoid", AUTOCAST, "BCEWithLogitsLoss", {", nn.Sigmoid()": "", "nn.BCELoss": "nn.BCEWithLogitsLoss"}),
    Cure("box_areas", HALF_LOSS, r"\.float\(\) on an operand", {"size[:, 0] *": "size[:, 0].float() *", "torch.minimum(size, batch[1])": "torch.minimum(size.float(), batch[1])", "batch[1].prod": "batch[1].float().prod"}),
    Cure("ciou_eps", HALF_LOSS, r"\.float\(\) before adding the eps", {"- iou + shape": "- iou.float() + shape"}),
    Cure("eps_rounds_to_zero", AUTOCAST, r"\.float\(\) before adding the eps", WIDE_EPS),
    Cure("eps_rounds_to_zero", ("master",), "cast it back", cast_back("x / (x.abs().amax(-1, keepdim=True) + 1e-12)") | WIDE_EPS),
    Cure("root_backward", TRAINING, "one of 1e-4", {"+ 1e-9": "+ 1e-4"}),
    Cure("silent_norm", AUTOCAST, r"\.float\(\)", WIDE_POWER),
    Cure("silent_norm", HALVED, r"\.float\(\).*cast it back", WIDE_POWER | cast_back("x * torch.rsqrt(power + 1e-6)")),
    Cure("poisoned_buffer", AUTOCAST, r"\.float\(\)", {"(x * x)": "(x.float() * x)"}),
    Cure("variance_cancels", AUTOCAST, r"\.float\(\)", WIDE_VARIANCE),
    Cure("variance_cancels", HALVED, r"\.float\(\).*cast it back", WIDE_VARIANCE | cast_back("(x - mean) / (variance + 1e-3).sqrt()", "h")),
    Cure("clamp_bound", AUTOCAST, r"\.float\(\) before", WIDE_ACTION),
    Cure("clamp_bound", HALVED, "cast it back", WIDE_ACTION | cast_back("torch.log(1 + action) - torch.log(1 - action)")),
    Cure("counts_overflow", AUTOCAST, "running total", WIDE_TOTALS),
    Cure("counts_overflow", HALVED, "running total.*cast it back", WIDE_TOTALS | cast_back("x + totals / 1e5")),
    Cure("scatter_mean", AUTOCAST, r"\.float\(\)", WIDE_SUMS),
    Cure("scatter_mean", HALVED, r"\.float\(\).*cast it back", WIDE_SUMS | cast_back("total / count[:, None]")),
    Cure("odd_fft", AUTOCAST, r"\.float\(\)", {"fft(x)": "fft(x.float())"}),
    Cure("odd_fft", HALVED, r"\.float\(\).*cast it back", {"fft(x).real": "fft(x.float()).real.to(x.dtype)"}),
    Cure("zero_dim_divisor", AUTOCAST, "that other tensor", WIDE_DIVIDEND),
    Cure("zero_dim_divisor", HALVED, "that other tensor.*cast it back", cast_back("(h * 3000) / count * 30", "h") | WIDE_DIVIDEND),
    Cure("variance_cast_large", AUTOCAST, "Remove the cast", LATE_SPREAD),
    Cure("variance_cast_large", HALVED, "Remove the cast.*cast it back", LATE_SPREAD | cast_back("centred * spread.rsqrt()", "h")),
    Cure("timestep_cast", AUTOCAST, "Remove the cast", LATE_STEPS),
    Cure("timestep_cast", ("master",), "Remove the cast.*cast it back", LATE_STEPS | cast_back("x * (steps[:, None] * rates).sin()")),
    Cure("grid_coordinates", TRAINING, "Remove the cast", {"grid = grid.to(shift.dtype)": "pass"}),
    Cure("labels_cast", AUTOCAST, "Integers need", {".to(h.dtype)": ".float()"}),
    Cure("rotary_positions", AUTOCAST, "enabled=False", {"angles = ": NO_AUTOCAST + "angles = "}),
    Cure("distance_cancels", AUTOCAST, "enabled=False", {"cross = ": NO_AUTOCAST + "cross = "}),
    Cure("own_autocast", AUTOCAST, "enabled=False", {"return (positions": NO_AUTOCAST + "return (positions"}),
    Cure("own_autocast", HALVED, "enabled=False.*cast it back", {"return (positions": NO_AUTOCAST + "return (positions", ".sin() +": ".sin().to(h.dtype) +"}),
    Cure("fused_logits", AUTOCAST, "Normalise the queries and keys", {"q * 12, k * 0.5 + 700": "F.layer_norm(q * 12, [16]), F.layer_norm(k * 0.5 + 700, [16])"}),
    Cure("tiny_activations", TRAINING, "nearer 1", {"x * 2e-8": "x * 2", "* 1e8": "* 1.0", "x.float() *": "x *"}),
    Cure("rare_batch", ALL, "Normalise or clip|Rescale the inputs", {"yield x,": "yield x.clamp(-10, 10),"}),
    Cure("no_scale_fits", TRAINING, "similar sizes", {"pressure + strain": "pressure / 1e4 + strain * 1e8"}),
    Cure("tiny_gradients", TRAINING, "rescale the targets", {" * 1e-5": ""}),
    Cure("broken_in_fp32", TRAINING, r"sqrt\(x \+ 1e-6\)", {".sum(-1).sqrt()": ".sum(-1).add(1e-6).sqrt()"}),
    Cure("sinkhorn_exp", ALL, "Subtract the maximum", {"sharp.exp()": "(sharp - sharp.max()).exp()"}),
    Cure("backward_ignores_scale", TRAINING, "by the gradient that it is given", {"saved_tensors[0],": "saved_tensors[0] * grad,"}),
    Cure("complex_weights", AUTOCAST, "real pairs", {"9, dtype=torch.cfloat": "9, 2", "* self.weight": "* torch.view_as_complex(self.weight)"}),
]  # fmt: skip


def scan_file(path, mode, precision_map=None):
    workload = sources.load(sources.Source(str(path)))
    return diagnose(profile(workload, Settings(device="cpu"), precision_map, mode), choose())


def edited(case, edits, folder):
    source = (CASES / f"{case}.py").read_text()
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    (folder / f"{case}.py").write_text(source)
    return folder / f"{case}.py"


@pytest.mark.parametrize(
    ("cure", "mode"), [pytest.param(cure, mode, id=f"{cure.case}-{mode}") for cure in CURES for mode in cure.modes]
)
def test_the_edit_that_the_first_finding_asks_for_cures(cure, mode, tmp_path):
    findings = scan_file(CASES / f"{cure.case}.py", mode).findings
    assert re.search(cure.advice, findings[0].fix)
    if mode != "autocast" and cure.case != "own_autocast":
        assert not any("autocast" in (one.message + one.fix).lower() for one in findings)
    cured = scan_file(edited(cure.case, cure.edits, tmp_path), mode)
    assert cured.verdict == "safe", cured.findings


def test_a_halved_model_that_raises_is_told_to_cast_and_then_shows_its_lost_digits(tmp_path):
    first = scan_file(CASES / "timestep_cast.py", "inference").findings[0]
    assert (first.code, ".to(other.dtype)" in first.fix) == ("OP002", True)
    cast = cast_back("x * (steps[:, None] * rates).sin()")
    second = scan_file(edited("timestep_cast", cast, tmp_path), "inference").findings[0]
    assert re.search("Remove the cast.*cast it back", second.fix)
    assert scan_file(edited("timestep_cast", LATE_STEPS | cast, tmp_path), "inference").verdict == "safe"


@pytest.mark.parametrize("mode", HALVED)
@pytest.mark.parametrize(
    ("case", "readers"),
    [("rotary_positions", []), ("distance_cancels", []), ("linear_attention", []), ("frozen_half_base", ["norm"])],
)
def test_keeping_the_named_module_in_fp32_cures(case, readers, mode):
    first = scan_file(CASES / f"{case}.py", mode).findings[0]
    assert re.search("any layer that reads" if readers else "keep this code in FP32", first.fix)
    kept = parse({"schema": 2, "mode": mode, "modules": dict.fromkeys([first.module, *readers], "fp32")})
    assert scan_file(CASES / f"{case}.py", mode, kept).verdict == "safe"
