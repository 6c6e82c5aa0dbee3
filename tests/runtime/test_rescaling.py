"""A factor changes no mathematics, wherever a map can be applied."""

import copy
import io

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import fp16doctor
from tests import zoo

FACTORS = {"schema": 2, "rescale": {"1": {"gradient": 1024}, "1.2": {"output": 16, "gradient": 4}, "0": {"output": 8}}}


class Checkpointed(nn.Sequential):
    reentrant = None

    def forward(self, x):
        for layer in self:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


def net():
    torch.manual_seed(0)
    inner = Checkpointed(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    model = nn.Sequential(nn.Linear(32, 32), inner, nn.ReLU(inplace=True), nn.Linear(32, 32), nn.Linear(32, 8))
    model[3].weight = inner[0].weight
    return model


def gradients(model, call=None):
    model.zero_grad()
    zoo.classify(call or model, next(zoo.data())).backward()
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("way", ["plain", "checkpoint", "reentrant", "compiled", "pickled", "hooked"])
def test_in_fp32_factors_change_no_bit_of_a_gradient(apply, way):
    wanted, model, call, seen = gradients(net()), net(), None, []
    # With everything in FP32, factors act and nothing is rounded.
    precision = apply(model, FACTORS | {"loss": "fp32", "modules": {"": "fp32"}})
    model[1].reentrant = {"checkpoint": False, "reentrant": True}.get(way)
    if way == "compiled":
        call = torch.compile(model, fullgraph=True, backend="aot_eager")
    if way == "pickled":
        torch.save(model, file := io.BytesIO())
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    if way == "hooked":
        model[0].register_forward_hook(lambda module, args, output: seen.append(output))
    with precision.autocast():
        torch.testing.assert_close(gradients(model, call), wanted, rtol=0, atol=0)
    assert all(torch.equal(output, net()[0](next(zoo.data())[0])) for output in seen)


@pytest.mark.parametrize("mode", ["autocast", "master", "memory-efficient"])
def test_a_gradient_factor_lets_a_tiny_loss_term_train_with_fp16_products(apply, mode):
    torch.manual_seed(0)
    model, dtypes = nn.ModuleDict({"large": nn.Linear(32, 8), "tiny": zoo.mlp()}), []
    exact = copy.deepcopy(model)

    def loss(model, batch):
        return zoo.classify(model.large, batch) + 1e-12 * zoo.classify(model.tiny, batch)

    precision = apply(model, {"mode": mode, "rescale": {"tiny": {"gradient": 2**40}}, "scaler": {"init_scale": 256}})
    model.tiny[2].register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    zoo.train(model, precision, precision.prepare(torch.optim.SGD(model.parameters(), 0.0)), zoo.data(1), loss)
    loss(exact, next(zoo.data())).backward()
    got = model.tiny[0].weight.grad / (256 if precision.map.half_weights else 1)
    assert (dtypes, zoo.relative_error(got, exact.tiny[0].weight.grad) < 0.01) == ([torch.float16], True)


def test_an_output_factor_made_for_the_bare_layer_holds_under_lora(apply):
    model = peft.get_peft_model(zoo.mlp(), peft.LoraConfig(target_modules=["2"], init_lora_weights=False))
    x = next(zoo.data())[0]
    wanted = model(x)
    with apply(model, {"modules": {"": "fp32"}, "rescale": {"2": {"output": 64}}}).autocast():
        assert torch.equal(model(x), wanted)


class Gated(nn.Linear):
    def forward(self, x):
        return super().forward(x).sigmoid()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"gated": {"output": 4}}, "linear and convolution layers"),
        ({"norm": {"output": 4}}, "linear and convolution layers"),
        ({"attention.out_proj": {"output": 4}}, "never called"),
        ({"block": {"gradient": 4}}, "also used outside it"),
        ({"nrom": {"gradient": 4}}, "Did you mean 'norm'"),
        ({"norm": {"gradient": 3}}, "power of two"),
        ({"norm": {"gradient": "4"}}, "without quotes"),
        ({"norm": {"gradients": 4}}, "Did you mean 'gradient'"),
    ],
)
def test_an_entry_that_would_change_the_mathematics_is_refused(entry, message):
    norm = nn.LayerNorm(4)
    parts = {"gated": Gated(4, 4), "norm": norm, "attention": nn.MultiheadAttention(4, 1), "block": nn.Sequential(norm)}
    with pytest.raises(fp16doctor.InputError, match=message):
        fp16doctor.apply(nn.ModuleDict(parts), {"schema": 2, "rescale": entry})


def penalised_gradients(model):
    x = next(zoo.data())[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return slope.square().mean(), list(model.parameters())


def test_a_gradient_penalty_is_unchanged_by_factors(apply):
    wanted, model = torch.autograd.grad(*penalised_gradients(net())), net()
    precision = apply(model, FACTORS)
    loss, weights = penalised_gradients(model)
    got = torch.autograd.grad(precision.scaler.scale(loss), weights)
    torch.testing.assert_close([gradient / 65536 for gradient in got], list(wanted))


class Constrained(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.utils.weight_norm(nn.Linear(32, 8)),
        lambda: nn.utils.spectral_norm(nn.Linear(32, 8)),
        lambda: prune.l1_unstructured(nn.Linear(32, 8), "bias", 0.5),
        lambda: Constrained(32, 8),
    ],
)
def test_a_gradient_factor_holds_for_weights_that_a_call_makes_or_changes(apply, layer):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 32), layer())

    plain, model = build(), build()
    apply(model, {"rescale": {"1": {"gradient": 256}}})
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("rivals", [("0.*", "*.0"), ("0.0", "1")], ids=["patterns", "names of a shared layer"])
def test_entries_that_give_one_layer_different_factors_are_refused(order, rivals):
    layer = nn.Linear(4, 4)
    entries = list(zip(rivals, [{"output": 2}, {"output": 1024}], strict=True))[::order]
    with pytest.raises(fp16doctor.InputError, match="different factors"):
        fp16doctor.apply(nn.Sequential(nn.Sequential(layer), layer), {"schema": 2, "rescale": dict(entries)})


@pytest.mark.parametrize("order", [1, -1])
def test_an_exact_name_settles_a_conflict_between_patterns(apply, order):
    model, x = nn.Sequential(nn.Sequential(nn.Linear(64, 1, bias=False))), torch.ones(1, 64)
    nn.init.constant_(model[0][0].weight, 1e4)
    wanted = model(x)
    entries = [("0.*", {"output": 2}), ("0.0", {"output": 1024}), ("*.0", {"output": 4})][::order]
    with apply(model, {"rescale": dict(entries)}).autocast():
        torch.testing.assert_close(model(x), wanted, rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("factors", [{"output": 4096}, {"gradient": 32}, {"output": 32, "gradient": 32}])
@pytest.mark.parametrize("merged", [False, True])
def test_outside_autocast_a_16_bit_base_gives_what_it_does_with_no_map(apply, dtype, factors, merged):
    def build():
        return peft.get_peft_model(zoo.mlp().to(dtype), peft.LoraConfig(target_modules=["2"], init_lora_weights=False))

    plain, model, x = build(), build(), next(zoo.data())[0].to(dtype)
    apply(model, {"rescale": {"0": factors, "2": factors}})
    if merged:
        plain, model = plain.merge_and_unload(), model.merge_and_unload()
    torch.testing.assert_close(model(x), plain(x), rtol=0, atol=0)
