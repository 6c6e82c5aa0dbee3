"""`apply` on CUDA devices, with torch's own autocast."""

import copy
import io

import pytest
import torch
from torch import nn

import fp16doctor
from tests import zoo
from tests.gpu import models
from tests.gpu.models import Split, classify

pytestmark = pytest.mark.gpu

MODES = ["autocast", "master", "memory-efficient"]
CURE = {"back.0": "fp32"}


def applied(model, catch=False, **entries):
    return fp16doctor.apply(model, {"schema": 2, "scaler": {"init_scale": 256}} | entries, catch=catch)


def train(model, precision, steps=4, **options):
    optimizer = precision.prepare(torch.optim.AdamW(model.parameters(), 3e-3, **options))
    return zoo.train(model, precision, optimizer, zoo.data(steps), classify)


def in_fp32(model, steps=4):
    return zoo.train_fp32(model, torch.optim.AdamW(model.parameters(), 3e-3), zoo.data(steps), classify)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["foreach", "fused"])
def test_a_split_model_trains_as_in_fp32(mode, options):
    model = Split(gain=600)
    losses = train(model, precision := applied(model, mode=mode, modules=CURE), **options)
    assert losses == pytest.approx(in_fp32(Split(gain=600)), rel=0.01)
    assert precision.stats()["skipped_steps"] == 0
    precision.remove()
    assert models.devices_of(model) == models.devices_of(Split())


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("clips", [False, True])
def test_a_fused_optimizer_skips_a_step_that_overflows_on_every_card(optimizer, clips):
    model = Split()
    precision, optimizer = applied(model, scaler={"init_scale": 2**30}), optimizer(model.parameters(), fused=True)
    with precision.autocast():
        loss = classify(model, next(zoo.data()))
    precision.scaler.scale(loss).backward()
    if clips:
        precision.scaler.unscale_(optimizer)
    precision.scaler.step(optimizer)
    precision.scaler.update()
    assert precision.stats()["skipped_steps"] == 1
    assert all(map(torch.equal, model.parameters(), Split().parameters()))


@pytest.mark.parametrize("mode", MODES)
def test_a_split_model_is_clipped_saved_and_resumed(mode):
    def start():
        precision = applied(model := Split(), mode=mode)
        return model, precision, precision.prepare(torch.optim.AdamW(model.parameters(), 3e-3))

    def step(model, precision, optimizer):
        optimizer.zero_grad()
        with precision.autocast():
            loss = classify(model, next(zoo.data()))
        precision.scaler.scale(loss).backward()
        precision.scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        precision.scaler.step(optimizer)
        precision.scaler.update()
        return float(norm)

    classify(wanted := Split(), next(zoo.data())).backward()
    first, second = start(), start()
    assert step(*first) == pytest.approx(float(nn.utils.clip_grad_norm_(wanted.parameters(), 1)), rel=0.02)
    torch.save([part.state_dict() for part in first], saved := io.BytesIO())
    for part, state in zip(second, torch.load(io.BytesIO(saved.getvalue()), map_location="cpu"), strict=True):
        part.load_state_dict(state)
    assert [step(*first), step(*first)] == [step(*second), step(*second)]


@pytest.mark.parametrize("mode", ["autocast", "master"])
def test_catch_promotes_a_layer_on_the_last_card(mode):
    model = Split(gain=600)
    losses = train(model, precision := applied(model, catch=True, mode=mode), steps=8)
    assert precision.map.modules["back.0"] == "fp32"
    assert losses[-1] < 2.3


def test_factors_act_across_cards():
    model = Split()
    precision = applied(model, rescale={"front": {"gradient": 16}, "back.1": {"output": 8}})
    assert train(model, precision) == pytest.approx(in_fp32(Split()), rel=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_the_card_may_be_the_default_device(mode):
    batches = list(zoo.data(8))
    with torch.device(models.last_card()):
        model = zoo.loud_net()
        precision = applied(model, catch=True, mode=mode)
        optimizer = precision.prepare(torch.optim.AdamW(model.parameters()))
        losses = zoo.train(
            model, precision, optimizer, [[part.to(models.last_card()) for part in one] for one in batches]
        )
    assert (precision.map.modules["0"], losses[-1] < 2.5) == ("fp32", True)


def test_a_model_may_move_to_the_card_after_apply():
    precision = applied(model := zoo.loud_net(), modules={"0": "fp32"})
    model.to(models.last_card())
    with precision.autocast():
        scores = model(torch.randn(4, 32, device=models.last_card()))
    assert (scores.dtype, bool(scores.isfinite().all())) == (torch.float16, True)


def test_autocast_is_the_cards_when_the_first_layers_stay_on_the_cpu():
    model = Split(first="cpu")
    with (precision := applied(model)).autocast():
        assert model(torch.randn(4, 32)).dtype == torch.float16
        assert model.front(torch.randn(4, 32)).dtype == torch.float32
    assert train(model, precision) == pytest.approx(in_fp32(Split(first="cpu")), rel=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_a_model_under_a_device_map_trains_as_in_fp32(mode):
    model, wanted = (models.dispatched(models.llama(gain=1000)) for _ in range(2))
    precision = applied(model, mode=mode, modules={"model.layers.1": "fp32", "model.norm": "fp32"})
    optimizer, batches = precision.prepare(torch.optim.AdamW(model.parameters())), models.sentences(3)
    losses = zoo.train(model, precision, optimizer, batches, models.next_token_loss)
    in_fp32 = zoo.train_fp32(wanted, torch.optim.AdamW(wanted.parameters()), batches, models.next_token_loss)
    assert losses == pytest.approx(in_fp32, rel=0.01)


@pytest.mark.parametrize("mode", ["autocast", "inference"])
@pytest.mark.parametrize("first", [0, "cpu"], ids=["on cards", "offloaded"])
def test_a_model_under_a_device_map_predicts_as_in_fp32(mode, first):
    model, (ids,) = models.dispatched(models.llama(gain=1000), first), models.sentences(1)
    precision = applied(model, mode=mode, modules={"model.layers.1.mlp": "fp32", "model.norm": "fp32"})
    with torch.no_grad(), precision.autocast():
        logits, wanted = model(ids).logits, models.llama(gain=1000)(ids.cpu()).logits
    assert logits.dtype == torch.float16
    assert zoo.relative_error(logits.cpu(), wanted) < 0.01


def without_batch_norm(gain):
    """DataParallel gives each card its own statistics, which one device would not."""
    model = zoo.loud_net(gain)
    del model[2]
    return model


def on_the_first_card(count):
    return [[part.cuda() for part in batch] for batch in zoo.data(count)]


@pytest.mark.parametrize(
    "entries",
    [
        {"modules": {"0": "fp32", "0.inner": "fp16"}},
        {"modules": {"0": "fp32"}, "loss": "fp32"},
        {"modules": {"0": "fp32"}, "rescale": {"1": {"output": 8}, "3": {"gradient": 4}}},
        {"modules": {"0": "fp32"}, "mode": "master"},
        {"modules": {"0": "fp32"}, "mode": "memory-efficient", "rescale": {"3": {"gradient": 4}}},
        {"modules": {"0": "fp32"}, "dtype": "bf16"},
    ],
    ids=str,
)
def test_data_parallel_keeps_to_the_map_on_each_card(entries, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    model, wanted, seen = without_batch_norm(600).cuda(), without_batch_norm(600).cuda(), set()
    model[2].register_forward_hook(lambda _, args, output: seen.add((output.device.index, len(output))))
    model[0].inner.register_forward_hook(lambda _, args, output: seen.add(output.dtype))
    precision = applied(model, **entries)
    optimizer = precision.prepare(torch.optim.SGD(model.parameters(), 0.1))
    losses = zoo.train(nn.DataParallel(model), precision, optimizer, on_the_first_card(4))
    in_fp32 = zoo.train_fp32(wanted, torch.optim.SGD(wanted.parameters(), 0.1), on_the_first_card(4))
    assert losses == pytest.approx(in_fp32, rel=0.01)
    count, inner = torch.cuda.device_count(), torch.float16 if "0.inner" in entries["modules"] else torch.float32
    assert seen == {inner, *((index, 32 // count) for index in range(count))}


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_catch_promotes_under_data_parallel(is_wrapped_first):
    model = without_batch_norm(600).cuda()
    parallel = nn.DataParallel(model)
    precision = applied(parallel if is_wrapped_first else model, catch=True)
    losses = zoo.train(parallel, precision, torch.optim.AdamW(model.parameters()), on_the_first_card(8))
    assert (precision.map.modules["0"], losses[-1] < 2.5) == ("fp32", True)


def test_a_copy_on_another_card_keeps_the_map():
    precision = applied(model := zoo.loud_net().cuda(), modules={"0": "fp32"})
    average = copy.deepcopy(model).to(models.last_card())
    with precision.autocast():
        assert average(torch.randn(4, 32, device=models.last_card())).isfinite().all()


def test_bfloat16_gradients_are_unscaled_where_the_stock_kernel_refuses_them():
    model = Split()
    model.front[0].bfloat16()
    assert train(model, applied(model)) == pytest.approx(in_fp32(Split()), rel=0.02)
