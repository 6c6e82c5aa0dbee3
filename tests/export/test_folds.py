"""Each model is exported, loaded into a new instance, halved, and compared with the original in FP32."""

import copy
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from fp16doctor.errors import InputError
from fp16doctor.export import exporter, folder
from fp16doctor.replay.step_runner import Settings
from fp16doctor.workload.workload import Workload

OUT = Path("out")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def vectors(count=4):
    return [torch.randn(8, 16) for _ in range(count)]


def call(model, batch):
    return model(batch)


def export(model, batches=None, infer=call, loss=None):
    batches = batches or vectors()
    OUT.mkdir()
    workload = Workload("", lambda: copy.deepcopy(model), lambda: batches, loss, infer=None if loss else infer)
    return exporter.export(workload, Settings(steps=2), OUT)


def error_in_half(model, batch=None, infer=call, weights=None):
    """Of the exported weights, or of those given."""
    batch = vectors(1)[0] if batch is None else batch
    if weights is None and hasattr(model, "from_pretrained"):
        halved = type(model).from_pretrained(OUT)
    else:
        halved = copy.deepcopy(model)
        halved.load_state_dict(weights or safetensors.torch.load_file(OUT / "model.safetensors"))
    wanted, got = (
        infer(model.eval(), batch),
        infer(halved.eval().half(), batch.half() if batch.is_floating_point() else batch),
    )
    return ((got.float() - wanted).norm() / wanted.norm()).nan_to_num(torch.inf).item()


def loud(layer, factor):
    layer.weight *= factor
    return layer


class Stream(nn.Module):
    """A residual stream that one block makes overflow."""

    def __init__(self, block=None):
        super().__init__()
        self.embed, self.norm = loud(nn.Linear(16, 16), 8), nn.LayerNorm(16)
        self.block = block or loud(nn.Linear(16, 16), 1e5)
        self.last_norm, self.head = nn.LayerNorm(16), nn.Linear(16, 24)

    def stream(self, x):
        x = self.embed(x)
        return x + self.block(self.norm(x))

    def forward(self, x):
        return self.head(self.last_norm(self.stream(x)))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.ModuleList([nn.Linear(16, 8), loud(nn.Linear(8, 16), 2e5)]) for _ in range(3))
        self.chosen = (0, 1)

    def forward(self, x):
        return sum(down(F.gelu(up(x))) for down, up in (self.experts[number][::-1] for number in self.chosen))


class Gain(nn.Module):
    """As Gemma's norm: it works in FP32, and stores its gain less one."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.5, 9e4] * 8))

    def forward(self, x):
        return (x.float() * (1.0 + self.weight.float())).type_as(x)


class Squares(nn.Module):
    def __init__(self, widens):
        super().__init__()
        self.widens = widens

    def forward(self, x):
        wide = x.float() if self.widens else x
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Fourier(nn.Module):
    """As FNet's mixer: only the real part of an FP32 transform is cast back."""

    def forward(self, x):
        return torch.fft.fft2(x.float()).real.to(x.dtype)


def convnet():
    model = nn.Sequential(
        nn.Unflatten(1, (1, 4, 4)), loud(nn.Conv2d(1, 8, 3, padding=1), 2e5), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.BatchNorm2d(8, momentum=None), nn.Flatten(), nn.Linear(32, 24),
    )  # fmt: skip
    model(torch.randn(64, 16))
    return model


BROKEN = {
    "stream": Stream,
    "gain": lambda: Stream(Gain()),
    "batch norm": convnet,
    "fourier": lambda: nn.Sequential(loud(nn.Linear(16, 16), 2e4), Fourier(), nn.LayerNorm(16), nn.Linear(16, 24)),
    "squares": lambda: nn.Sequential(loud(nn.Linear(16, 16), 1000), Squares(False), nn.Linear(16, 24, bias=False)),
    "underflow": lambda: nn.Sequential(loud(nn.Linear(16, 16, False), 1e-7), loud(nn.Linear(16, 24, False), 1e5)),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_model_that_half_breaks_works_once_exported(name):
    model = BROKEN[name]()
    assert error_in_half(model, weights=model.state_dict()) > 0.1
    result = export(model)
    assert error_in_half(model) < 0.005
    assert result.evidence.calls == 2
    assert 4 * result.evidence.peak_after < 2 * 65504


@pytest.mark.parametrize("name", ["stream", "gain", "batch norm"])
def test_weights_that_were_loaded_in_bfloat16_are_exported(name):
    model = BROKEN[name]().bfloat16()
    export(model)
    assert error_in_half(model.float()) < 0.005


def test_a_copy_of_a_weight_may_be_changed_in_place():
    class Masked(nn.Linear):
        def forward(self, x):
            weight = self.weight.clone()
            weight[0].mul_(0.5)
            return F.linear(x, weight, self.bias)

    export(model := Stream(loud(Masked(16, 16), 1e5)))
    assert error_in_half(model) < 0.005


def test_values_that_the_code_widens_need_no_factor():
    model = nn.Sequential(loud(nn.Linear(16, 16), 1000), Squares(True), nn.Linear(16, 24))
    assert export(model).exponents == {}
    assert error_in_half(model) < 0.005


def test_an_overflow_that_a_tanh_hides_is_no_obstacle():
    class Gelu(nn.Module):
        def forward(self, x):
            return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x.pow(3))))

    result = export(model := nn.Sequential(loud(nn.Linear(16, 16), 200), Gelu()))
    assert error_in_half(model) < 0.005
    assert (result.exponents, result.limits) == ({}, ())
    assert result.evidence.peak_after < 2000


def test_an_idle_expert_takes_the_factor_of_the_others():
    result = export(model := Stream(Experts()))
    model.block.chosen = (0, 2)
    assert error_in_half(model) < 0.005
    assert "block.experts.2.0.weight" in result.limits[0]


def test_an_idle_branchs_running_statistics_take_the_factor_of_the_others():
    model = nn.ModuleList([convnet(), convnet()])
    export(model, infer=lambda model, x: model[0](x))
    assert error_in_half(model, infer=lambda model, x: model[1](x)) < 0.005


def test_a_stream_that_an_unreached_head_may_read_is_not_scaled():
    model = Stream()
    model.probe = nn.Linear(16, 2)
    assert "no batch reached probe.weight" in export(model).obstacle.reason


def test_an_unreached_part_beside_the_stream_keeps_its_weights():
    model = nn.ModuleDict({"decoder": Stream(), "encoder": nn.Linear(16, 16)})
    export(model, infer=lambda model, x: model.decoder(x))
    assert torch.equal(
        safetensors.torch.load_file(OUT / "model.safetensors")["encoder.bias"], model.encoder.bias.half()
    )
    assert error_in_half(model, infer=lambda model, x: model.decoder(x)) < 0.005


def test_a_weight_that_is_tied_to_an_idle_layer_is_not_scaled():
    model = nn.ModuleDict({"body": Stream(), "table": nn.Embedding(16, 16)})
    model.table.weight = model.body.embed.weight
    assert "no batch reached table.weight" in export(model, infer=lambda model, x: model.body(x)).obstacle.reason


def test_tied_weights_keep_all_their_keys_and_stay_equal():
    model = Stream()
    model.head = nn.Linear(16, 16)
    model.head.weight = model.embed.weight
    assert export(model).exponents["head.weight"] < 0
    stored = safetensors.torch.load_file(OUT / "model.safetensors")
    assert torch.equal(stored["head.weight"], stored["embed.weight"])
    assert {tensor.dtype for tensor in stored.values()} == {torch.float16}
    assert error_in_half(model) < 0.005


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_buffer_takes_a_factor_only_if_it_is_stored(is_stored):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = loud(nn.Linear(16, 16), 1e5)
            self.register_buffer("shift", 3e4 * torch.rand(16), persistent=is_stored)

        def forward(self, x):
            return self.layer(x) + self.shift

    result = export(model := Stream(Shifted()))
    if is_stored:
        assert error_in_half(model) < 0.005
    else:
        assert (result.obstacle.pin.op, result.obstacle.pin.module) == ("add", "block")


def test_an_input_that_is_zero_in_every_batch_may_still_be_more():
    class Conditioned(Stream):
        def forward(self, x, condition):
            return self.head(self.last_norm(self.stream(x) + condition))

    batches = [(x, torch.zeros(16)) for x in vectors()]
    assert export(Conditioned(), batches, lambda model, batch: model(*batch)).obstacle.pin.op == "add"


def test_an_eps_that_would_come_to_matter_is_named():
    model = Stream(nn.Sequential(nn.Sigmoid(), loud(nn.Linear(16, 16), 2e5)))
    model.embed.weight *= 1e-3
    model.embed.bias *= 1e-3
    obstacle = export(model).obstacle
    assert "eps" in obstacle.reason
    assert obstacle.pin.module == "norm"


def test_a_fault_of_rounding_is_not_exported():
    class Cancels(nn.Linear):
        def forward(self, x):
            return (super().forward(x) + 4000) - 4000

    assert "With every value in range" in export(Cancels(16, 24)).obstacle.reason


def test_a_batch_that_was_set_aside_goes_to_the_solver_if_it_needs_more():
    model, batches = nn.Sequential(loud(nn.Linear(16, 16), 1000), nn.ReLU(), loud(nn.Linear(16, 24), 1e-2)), vectors()
    batches[3] *= 200
    assert export(model, batches).evidence.calls == 1
    assert error_in_half(model, batches[3]) < 0.005


def test_repeated_batches_do_not_count_as_unseen():
    result = export(Stream(), vectors(1) * 4)
    assert result.evidence.calls == 0
    assert "No other call of infer() was left for the proof" in result.limits[0]


@pytest.mark.parametrize("run", [call, lambda model, x: model.forward(x)])
def test_without_infer_the_models_own_calls_are_kept_the_same(run):
    # This loss is blind to the size of the outputs, and overflows in FP16.
    export(model := Stream(), loss=lambda model, x: (1e6 * F.normalize(run(model, x))).sum())
    assert error_in_half(model) < 0.005


def test_a_loss_that_needs_gradients_is_given_them():
    def penalty(model, x):
        return torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0].norm()

    export(model := Stream(), loss=penalty)
    assert error_in_half(model) < 0.005


def test_a_weight_that_the_loss_reads_keeps_its_values():
    result = export(Stream(), loss=lambda model, x: (model(x)[:, :16] @ model.embed.weight).sum())
    assert result.obstacle.pin.module == "embed.weight"


def test_quantised_weights_are_refused():
    model = Stream()
    model.head.weight = nn.Parameter(model.head.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(InputError, match="head is quantised"):
        export(model)


def llama(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes, **options))
    loud(model.model.layers[0].mlp.down_proj, 2e5 / 0.002 * (0.02 / model.config.initializer_range) ** 3)
    return model


def logits(model, tokens):
    return model(input_ids=tokens).logits


def tokens(count=2):
    return [torch.randint(64, (2, 8)) for _ in range(count)]


def test_a_transformers_model_is_sharded_and_keeps_its_ties(monkeypatch):
    monkeypatch.setattr(folder, "SHARD_SIZE", "3KB")
    model = llama(initializer_range=0.3, tie_word_embeddings=True)
    result = export(model, tokens(), logits)
    index, config = (json.loads((OUT / name).read_text()) for name in ("model.safetensors.index.json", "config.json"))
    assert len(set(index["weight_map"].values())) > 1
    assert "lm_head.weight" not in index["weight_map"]
    assert (config["dtype"], config["rms_norm_eps"]) == ("float16", model.config.rms_norm_eps)
    assert result.exponents["lm_head.weight"] < 0
    assert error_in_half(model, tokens(1)[0], logits) < 0.01


def test_the_configs_eps_shrinks_where_the_weights_alone_cannot_do_it():
    model = llama(rms_norm_eps=1e-4)
    result = export(model, tokens(), logits)
    assert result.config["rms_norm_eps"][1] == json.loads((OUT / "config.json").read_text())["rms_norm_eps"] < 1e-4
    assert error_in_half(model, tokens(1)[0], logits) < 0.01


def test_a_norm_with_an_eps_of_its_own_does_not_follow_the_configs():
    transformers = pytest.importorskip("transformers")
    # Swin's first norm has torch's default eps, which happens to equal the config's.
    sizes = {"image_size": 8, "embed_dim": 16, "depths": [1], "num_heads": [2], "window_size": 2, "num_labels": 24}
    model = transformers.SwinForImageClassification(transformers.SwinConfig(**sizes))
    loud([one for one in model.swin.encoder.modules() if isinstance(one, nn.Linear)][-1], 1e9)
    images = [torch.randn(4, 3, 8, 8) for _ in range(3)]
    result = export(model, images[:2], classes := lambda model, x: model(x).logits)
    assert result.obstacle is None
    assert result.config["layer_norm_eps"][0] == 1e-5
    assert error_in_half(model, images[2], classes) < 0.005


def test_lora_adapters_are_merged_into_a_16_bit_base():
    peft = pytest.importorskip("peft")
    base = llama(initializer_range=0.3).bfloat16()
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False, modules_to_save=["lm_head"])
    model = peft.get_peft_model(copy.deepcopy(base), config)
    export(model, tokens(), logits)
    batch = tokens(1)[0]
    wanted, got = logits(model.float(), batch), logits(type(base).from_pretrained(OUT).half(), batch)
    assert (logits(base.float(), batch) - wanted).norm() > 0.1 * wanted.norm() > 10 * (got - wanted).norm()


def test_an_overflow_in_the_last_of_many_outputs_is_an_obstacle():
    model = nn.ModuleList([*(nn.Linear(16, 24) for _ in range(8)), loud(nn.Linear(16, 24), 1e5)])
    assert export(model, infer=lambda model, x: [head(x) for head in model]).obstacle.value.module == "8"
