"""Frozen 16-bit and quantised weights, and trainable FP16 ones, through scan, tune, apply and catch."""

import copy

import bitsandbytes
import pytest
import torch
from torch import nn

import fp16doctor
from fp16doctor.replay.batches import on_device
from fp16doctor.replay.placement import choices_to_leave, place
from fp16doctor.runtime import swaps
from fp16doctor.torch_support.wide_products import product_by_slices
from tests import zoo

KINDS = ["fp16", "bf16", "4-bit", "8-bit", "float32 4-bit", "bfloat16 4-bit"]


def with_a_frozen_layer(kind):
    """Its frozen layer's output overflows FP16."""
    torch.manual_seed(0)
    frozen = nn.Linear(64, 64).requires_grad_(False)
    frozen.weight *= 1e5
    if kind.endswith("bit"):
        compute_dtype = getattr(torch, kind.split()[0], torch.float16)
        four_bits = bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=compute_dtype, quant_type="nf4")
        layer = four_bits if kind.endswith("4-bit") else bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
        layer.load_state_dict(frozen.state_dict())
        frozen = layer.to("cpu").requires_grad_(False)
    else:
        frozen.to(torch.float16 if kind == "fp16" else torch.bfloat16)
    first = nn.Linear(32, 64)
    first.weight.data *= 3
    return nn.Sequential(first, frozen, nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 8))


@pytest.mark.parametrize("kind", KINDS)
def test_an_overflow_in_a_frozen_layer_is_named_and_cured_by_an_entry_a_factor_or_catch(apply, kind):
    model = with_a_frozen_layer(kind)
    stored = model[1].weight.data.clone()
    report = fp16doctor.scan(model, zoo.data(), zoo.classify, steps=2)
    assert (report.verdict, report.findings[0].code, report.findings[0].module) == ("broken", "OV002", "1")
    tuned, rescaled = (
        fp16doctor.tune(model, zoo.data(), zoo.classify, steps=2, rescale=flag) for flag in (False, True)
    )
    assert (tuned.map.modules, list(rescaled.map.rescale), rescaled.map.modules) == ({"1": "fp32"}, ["1"], {})
    assert torch.equal(model[1].weight.data, stored)
    for given, catch in ((tuned, False), (rescaled, False), ({"scaler": {"init_scale": 64}}, True)):
        model = with_a_frozen_layer(kind)
        optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.01)
        losses = zoo.train(model, apply(model, given, catch=catch), optimizer, zoo.data(25))
        assert zoo.mean(losses[-3:]) < 0.6 * losses[1]


def test_the_graph_keeps_no_fp32_copy_of_a_frozen_weight(apply):
    model, saved = with_a_frozen_layer("fp16"), []
    wanted = copy.deepcopy(model).float()
    batch = next(zoo.data())
    zoo.classify(wanted, batch).backward()
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.abs().max()) or tensor, lambda tensor: tensor
    )
    with apply(model, {"modules": {"": "fp32"}}).autocast(), hooks:
        loss = zoo.classify(model, batch)
    loss.backward()
    assert saved
    assert wanted[1].weight.abs().max() not in saved
    assert torch.equal(model[0].weight.grad, wanted[0].weight.grad)


@pytest.mark.parametrize("largest", [10_000, 1000], ids=["whole", "in pieces"])
def test_a_scan_keeps_no_cast_of_a_weight_that_is_frozen_in_the_other_format(monkeypatch, largest):
    monkeypatch.setattr(swaps, "_LARGEST_CAST", largest)
    model, shapes = zoo.mlp(), []
    model[2].bfloat16().requires_grad_(False)

    def loss(model, batch):
        def pack(tensor):
            shapes.append((tensor.dtype, *tensor.shape))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return zoo.classify(model, batch)

    assert fp16doctor.scan(model, zoo.data(), loss, steps=1).gradient_error < 0.02
    assert (torch.float16, *model[4].weight.t().shape) in shapes
    assert (torch.float16, *model[2].weight.t().shape) not in shapes


def test_trainable_fp16_weights_get_their_diagnosis_and_a_map_in_master_mode(apply):
    model = zoo.mlp().half()
    report = fp16doctor.scan(model, zoo.data(), zoo.classify, steps=2)
    assert (report.verdict, report.findings[0].code) == ("broken", "LP005")
    tuned = fp16doctor.tune(model, zoo.data(), zoo.classify, steps=2)
    assert (tuned.map.mode, model[0].weight.dtype) == ("master", torch.float16)
    precision = apply(model, tuned)
    losses = zoo.train(model, precision, precision.prepare(torch.optim.Adam(model.parameters(), 0.01)), zoo.data(20))
    assert losses[-1] < 0.75 * losses[0]
    with pytest.warns(UserWarning, match="--mode inference"):
        apply(zoo.mlp().half())


def test_trainable_bfloat16_weights_get_their_diagnosis_and_train_under_our_scaler(apply):
    model = zoo.mlp().bfloat16()
    report = fp16doctor.scan(model, zoo.data(), zoo.classify, steps=2)
    assert (report.verdict, report.findings[0].code, report.findings[0].values["count"]) == ("broken", "OP006", 6)
    assert fp16doctor.scan(model, zoo.data(), zoo.classify, steps=2, dtype="bf16").verdict == "safe"
    losses = zoo.train(model, apply(model), torch.optim.Adam(model.parameters(), 0.01), zoo.data(20))
    assert losses[-1] < 0.75 * losses[0]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_weight_is_widened_by_slices(transposed):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, 2000), torch.randn(2000, 2000).half(), torch.randn(2000).half()
    weight = weight.T if transposed else weight
    wanted = torch.addmm(bias.double(), x.double(), weight.double())
    assert zoo.relative_error(product_by_slices("addmm", (bias, x, weight), {}), wanted) < 1e-6


def test_a_placed_model_and_a_batchs_lengths_stay_where_they_are():
    """The meta device stands in for a GPU."""
    gpu, spread = torch.device("meta"), nn.Sequential(nn.Linear(2, 2, device="meta"), nn.Linear(2, 2))
    assert (place(spread, gpu), spread[1].weight.device.type) == (gpu, "cpu")
    batch = {"x": torch.ones(3, 2), "lengths": torch.tensor([2, 1, 1])}
    tried = [[tensor.is_meta for tensor in on_device(batch, gpu, left).values()] for left in choices_to_leave(batch)]
    assert tried == [[True, True], [True, False], [False, False]]
    assert not on_device(batch | {"x": batch["x"].to(gpu)}, gpu)["lengths"].is_meta
