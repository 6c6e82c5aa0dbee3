"""A map names a network's layers as its own checkpoint does, and acts on it with any adapters, or none."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fp16doctor
from fp16doctor.runtime import roles
from tests import zoo


def network():
    """The output of layer 1 overflows FP16."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 8))
    model[0].weight.data *= 3
    model[1].weight.data *= 1e5
    return model


def with_lora(targets=("0", "1", "3"), **options):
    config = peft.LoraConfig(target_modules=list(targets), modules_to_save=["4"], init_lora_weights=False, **options)
    return peft.get_peft_model(network(), config)


WRAPPINGS = {
    "LoRA": with_lora,
    "LoRA elsewhere": lambda: with_lora(["3"]),
    "DoRA": lambda: with_lora(["0", "3"], use_dora=True),
    "LoHa": lambda: peft.get_peft_model(network(), peft.LoHaConfig(target_modules=["1"])),
    "mixed": lambda: peft.get_peft_model(network(), peft.LoraConfig(target_modules=["1"]), mixed=True),
    "tuner alone": lambda: peft.LoraModel(network(), peft.LoraConfig(target_modules=["1"]), "default"),
    "injected": lambda: peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["1"]), network()),
    "checkpointed": lambda: nn.Sequential(*map(checkpoint_wrapper, network())),
}


def error_of(model, precision):
    """Against the same weights with no map, in FP32."""
    x, plain = next(zoo.data())[0], copy.deepcopy(model)
    for module in plain.modules():
        roles.release(module)
    with torch.no_grad():
        wanted = plain.float()(x)
        with precision.autocast():
            return zoo.relative_error(model(x), wanted)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_scan_and_tune_give_the_networks_own_names(wrapping):
    report = fp16doctor.scan(WRAPPINGS[wrapping](), zoo.data(), zoo.classify, steps=1)
    assert (report.findings[0].code, report.findings[0].module) == ("OV002", "1")
    assert [module.name for module in report.modules] == [name for name, _ in network().named_modules()]
    assert fp16doctor.tune(WRAPPINGS[wrapping](), zoo.data(), zoo.classify, steps=1).map.modules == {"1": "fp32"}


@pytest.mark.parametrize("rescale", [False, True])
def test_a_tuned_map_acts_on_the_network_however_it_is_adapted(apply, rescale):
    tuned = fp16doctor.tune(with_lora(), zoo.data(), zoo.classify, steps=2, rescale=rescale)
    assert list(tuned.map.rescale if rescale else tuned.map.modules) == ["1"]
    for model in (network(), with_lora(), with_lora(["3"]), with_lora().merge_and_unload()):
        assert error_of(model, apply(model, tuned)) < 0.01


@pytest.mark.parametrize("pin", ["3", "3.base_layer", "base_model.model.3"])
def test_a_layer_is_pinned_by_any_of_its_names(pin):
    tuned = fp16doctor.tune(with_lora(), zoo.data(), zoo.classify, steps=1, keep_fp32=[pin])
    assert tuned.map.modules == {"1": "fp32", "3": "fp32"}


def test_catch_promotes_an_adapted_layer_under_the_networks_name(apply):
    precision = apply(model := with_lora(), {"scaler": {"init_scale": 64}}, catch=True)
    losses = zoo.train(model, precision, torch.optim.Adam(model.parameters()), zoo.data(6))
    assert (precision.map.modules, losses[-1] < 3) == ({"1": "fp32"}, True)


@pytest.mark.parametrize(
    "entries",
    [
        {"modules": {"base_model.model.1.base_layer": "fp32"}},
        {"modules": {"1.base_layer": "fp32"}},
        {"modules": {"1": "fp32", "1.lora_A.default": "fp16"}},
        {"rescale": {"base_model.model.1.base_layer": {"output": 64}}},
        {"rescale": {"base_model.model.1": {"output": 64}}, "modules": {"**.3": "fp32"}},
    ],
    ids=str,
)
def test_a_map_with_the_longer_names_of_earlier_releases_still_works(apply, entries):
    given = {"schema": 2} | entries
    assert fp16doctor.scan(with_lora(), zoo.data(), zoo.classify, steps=1, precision_map=given).verdict != "broken"
    precision = apply(model := with_lora(), given)
    assert error_of(model, precision) < 0.01


@pytest.mark.parametrize(
    "entries",
    [
        {"modules": {"1": "fp32"}},
        {"rescale": {"1": {"output": 64}}},
        {"rescale": {"1": {"output": 8}, "1.base_layer": {"output": 8}}},
        {"rescale": {"1": {"output": 64}}, "modules": {"2": "fp32"}, "mode": "inference"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:This copy of the model has FP16 weights")
@pytest.mark.parametrize("held", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_map_stays_in_force_through_a_merge(apply, entries, held):
    precision = apply(model := with_lora(), {"schema": 2} | entries)
    assert error_of(held(model).merge_and_unload(), precision) < 0.01


def test_gradient_factors_still_cancel_after_a_merge_and_are_removed_with_the_map(apply):
    entries = {"": {"gradient": 2}, "1": {"output": 64}, "3": {"gradient": 16}}
    precision = apply(model := with_lora(), {"schema": 2, "rescale": entries})
    merged, wanted = (one.merge_and_unload().requires_grad_() for one in (model, with_lora()))
    with precision.autocast():
        loss = zoo.classify(merged, next(zoo.data()))
    (loss + zoo.classify(wanted, next(zoo.data()))).backward()
    assert zoo.relative_error(merged[3].weight.grad, wanted[3].weight.grad) < 0.01
    precision.remove()
    assert not any(map(roles.is_governed, merged.modules()))
