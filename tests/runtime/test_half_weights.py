import copy

import pytest
import torch
from torch import nn

from fp16doctor.runtime.half_optimizer import round_stochastically
from fp16doctor.torch_support.trees import tensors_in
from tests import zoo

MODES = ["master", "memory-efficient"]


def test_listed_modules_and_their_tied_partners_keep_fp32_weights(apply):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    original = model[1].weight.detach().clone()
    precision = apply(model, {"mode": "master", "modules": {"0": "fp32"}})
    assert [layer.weight.dtype for layer in model] == [torch.float32, torch.float16, torch.float32]
    assert model[2].weight is model[0].weight
    assert model(torch.ones(2, 8)).dtype == torch.float32
    precision.remove()
    assert torch.equal(model[1].weight, original)


def test_masters_are_taken_before_rounding_and_follow_a_loaded_checkpoint(apply):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 1.0001)
    precision = apply(model, {"mode": "master"})
    optimizer = precision.prepare(torch.optim.SGD(model.parameters(), 0.0))
    assert optimizer.state_dict()["fp16doctor"]["masters"][0].item() == pytest.approx(1.0001, abs=1e-7)
    zoo.train(model, precision, optimizer, [torch.ones(1, 1)] * 3, lambda model, x: model(x).sum() / 8)
    model.load_state_dict({"weight": torch.full((1, 1), 3.0)})
    zoo.train(model, precision, optimizer, [torch.ones(1, 1)], lambda model, x: model(x).sum() / 8)
    assert model.weight.item() == 3


@pytest.mark.parametrize("value", [1.0001, -3.0004, 2.0**-26, 0.99999, 0.0])
def test_stochastic_rounding_picks_a_neighbour_and_is_right_on_average(value):
    rounded = round_stochastically(torch.full((200_000,), value), torch.Generator().manual_seed(0))
    assert torch.equal(rounded, rounded.half().float())
    assert len(rounded.unique()) <= 2
    assert rounded.double().mean() == pytest.approx(value, abs=abs(float(torch.tensor(value).half()) - value) * 0.2)


@pytest.mark.parametrize("mode", MODES)
def test_updates_too_small_for_fp16_still_add_up(apply, mode):
    def build():
        model = nn.Linear(512, 1, bias=False)
        nn.init.ones_(model.weight)
        return model, torch.optim.SGD(model.parameters(), 1e-4)

    def loss(model, x):
        return model(x.to(model.weight.dtype)).float().sum()

    batches = [torch.ones(1, 512)] * 100
    plain, optimizer = build()
    zoo.train_fp32(plain.half(), optimizer, batches, loss)
    model, optimizer = build()
    precision = apply(model, {"mode": mode, "scaler": {"init_scale": 8}})
    zoo.train(model, precision, precision.prepare(optimizer), batches, loss)
    assert plain.weight.float().mean() == 1
    assert model.weight.float().mean().item() == pytest.approx(0.99, abs=5e-4)


@pytest.mark.parametrize(("mode", "wanted"), [("autocast", 16), ("master", 16), ("memory-efficient", 12)])
def test_bytes_a_parameter_between_adam_steps(apply, mode, wanted):
    model = zoo.mlp()
    precision = apply(model, {"mode": mode, "scaler": {"init_scale": 64}})
    optimizer = precision.prepare(torch.optim.Adam(model.parameters()))
    zoo.train(model, precision, optimizer, zoo.data(2))
    weights, originals = list(model.parameters()), getattr(precision._enforcement.weights, "originals", {})
    held = tensors_in([weights, [each.grad for each in weights], optimizer.state_dict(), originals])
    size = sum({each.data_ptr(): each.nbytes for each in held}.values())
    assert size / sum(each.numel() for each in weights) == pytest.approx(wanted, abs=0.01)


def test_pieces_give_the_same_adam_state_as_one_whole_step(apply, monkeypatch):
    def moments():
        model = zoo.mlp()
        precision = apply(model, {"mode": "memory-efficient", "scaler": {"init_scale": 64}})
        optimizer = precision.prepare(torch.optim.Adam(model.parameters()))
        zoo.train(model, precision, optimizer, zoo.data(1))
        return optimizer.state_dict()["state"]

    whole = moments()
    monkeypatch.setattr("fp16doctor.runtime.half_optimizer._PIECE", 100)
    torch.testing.assert_close(moments(), whole, rtol=0, atol=0)


def test_an_unprepared_optimizer_is_told_about_prepare(apply):
    model = zoo.mlp()
    with pytest.raises(ValueError, match="prepare"):
        zoo.train(model, apply(model, {"mode": "master"}), torch.optim.Adam(model.parameters()), zoo.data(1))


@pytest.mark.parametrize("through_data", [False, True])
def test_an_edit_to_some_weights_reaches_the_master_and_the_others_keep_their_digits(apply, through_data):
    model = zoo.mlp()
    original = model[0].weight.detach().clone()
    precision = apply(model, {"mode": "master", "scaler": {"init_scale": 64}})
    optimizer = precision.prepare(torch.optim.SGD(model.parameters(), 0.0))
    zoo.train(model, precision, optimizer, zoo.data(1))
    with torch.no_grad():
        (model[0].weight.data if through_data else model[0].weight)[0] = 0.5
    zoo.train(model, precision, optimizer, zoo.data(1))
    precision.remove()
    assert model[0].weight[0].eq(0.5).all()
    assert torch.equal(model[0].weight[1:], original[1:])


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_counter_and_a_slow_average_neither_stall_nor_overflow(apply, shape):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(32, 8)
            self.register_buffer("seen", torch.zeros(shape))
            self.register_buffer("average", torch.ones(shape))

        def forward(self, x):
            self.seen += 4097
            self.average.mul_(0.9999)
            return super().forward(x)

    model = Counting()
    precision = apply(model, {"mode": "master", "scaler": {"init_scale": 64}})
    zoo.train(model, precision, precision.prepare(torch.optim.SGD(model.parameters())), zoo.data(40))
    # A buffer with dimensions is widened once it is seen to change, so its first update is rounded.
    assert model.seen.max().item() == pytest.approx(40 * 4097, abs=1)
    assert model.average.max().item() == pytest.approx(0.9999**40, abs=1.1e-4)


@pytest.mark.parametrize("mode", ["master", "memory-efficient"])
def test_a_run_resumes_with_the_map_that_it_saved_after_a_promotion(apply, mode):
    def start(given):
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), zoo.mlp())
        with torch.no_grad():
            model[0].weight *= 1e5
        precision = apply(model, given, catch=True)
        return model, precision, precision.prepare(torch.optim.Adam(model.parameters()))

    first = start({"mode": mode, "scaler": {"init_scale": 64}})
    zoo.train(*first, zoo.data(6))
    assert first[1].map.modules["0"] == "fp32"
    second = start(first[1].map)
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert zoo.train(*second, zoo.data(4)) == pytest.approx(zoo.train(*first, zoo.data(4)), rel=0.01)


@pytest.mark.parametrize("mode", ["master", "memory-efficient"])
def test_spectral_norm_trains_and_a_step_hooks_edit_is_kept(apply, mode):
    model = zoo.mlp()
    torch.nn.utils.parametrizations.spectral_norm(model[2])
    precision = apply(model, {"mode": mode, "scaler": {"init_scale": 64}})
    optimizer = precision.prepare(torch.optim.Adam(model.parameters(), 0.01))
    optimizer.register_step_post_hook(lambda *_: model[0].weight.data.clamp_(-0.125, 0.125))
    losses = zoo.train(model, precision, optimizer, zoo.data(30))
    assert losses[-1] < 0.85 * losses[0]
    assert model[0].weight.abs().max() == 0.125
