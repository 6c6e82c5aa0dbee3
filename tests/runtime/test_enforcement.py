import copy
import dataclasses
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp16doctor
from tests import zoo

HALF, FULL = torch.float16, torch.float32
OWN_CODE = {"modules": {"0": "fp32", "0.inner": "fp16"}}


class Spy(nn.Module):
    def __init__(self, child=None):
        super().__init__()
        self.child = child

    def forward(self, x, extra=None):
        self.extra = extra
        self.given, self.product = x.dtype, (x @ x.T).dtype
        self.returned = self.child(x).dtype if self.child else None
        return x @ x.T


def test_fp32_code_gets_widened_arguments_and_results_and_narrows_nothing(apply):
    model, x = Spy(Spy()), torch.ones(2, 2).half()
    precision = apply(model, {"modules": {"": "fp32", "child": "fp16"}})
    with precision.autocast():
        result = model(x, extra={"a": [(x, 3)], "b": x.long()})
    assert (model.given, model.product, model.child.product, model.returned, result.dtype) == (
        FULL,
        FULL,
        HALF,
        FULL,
        FULL,
    )
    assert (model.extra["a"][0][0].dtype, model.extra["b"].dtype) == (FULL, torch.int64)


def test_the_map_acts_under_the_users_own_fp16_autocast_and_nowhere_else(apply):
    model = Spy(Spy())
    apply(model, {"modules": {"": "fp32", "child": "fp16"}})
    seen = []
    for region in (torch.autocast("cpu", HALF), torch.enable_grad(), torch.autocast("cpu", torch.bfloat16)):
        with region:
            model(torch.ones(2, 2))
        seen.append((model.product, model.child.product))
    assert seen == [(FULL, HALF), (FULL, FULL), (torch.bfloat16, torch.bfloat16)]


def test_fp32_loss_code_may_call_any_submodule(apply):
    model = nn.ModuleDict({"a": Spy(Spy())})
    with apply(model, {"loss": "fp32"}).autocast():
        result = model["a"].child(torch.ones(2, 2))
        assert (model["a"].child.product, result.dtype, (result @ result).dtype) == (HALF, FULL, FULL)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_in_place_changes_to_widened_arguments_reach_the_caller(apply, context):
    class Meddler(nn.Module):
        def forward(self, x, items, table):
            x.mul_(2)
            items.append("new")
            table["new"] = table.pop("old")

    model = Meddler()
    with context(), apply(model, {"modules": {"": "fp32"}}).autocast():
        x = torch.ones(2).half()
        items, table = [torch.ones(1).half()], {"old": torch.ones(1).half()}
        model(x, items, table=table)
    assert (x.tolist(), items[1], items[0].dtype, list(table)) == ([2, 2], "new", HALF, ["new"])


def finite_under_autocast(model):
    with torch.autocast("cpu", HALF):
        return bool(model(next(zoo.data())[0]).isfinite().all())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_map_and_has_its_own_weights(apply, duplicate):
    model = zoo.loud_net()
    apply(model, OWN_CODE, catch=True)
    twin = duplicate(model)
    nn.init.constant_(model[0].inner.weight, torch.nan)
    assert finite_under_autocast(twin)


def test_the_model_stays_ordinary_and_remove_restores_it(apply):
    model = zoo.loud_net()
    keys, attributes, signature = list(model.state_dict()), set(vars(model[0])), inspect.signature(model[0].forward)
    precision = apply(model, OWN_CODE, catch=True)
    assert finite_under_autocast(model)
    assert isinstance(model[0], zoo.Loud)
    assert (list(model.state_dict()), inspect.signature(model[0].forward)) == (keys, signature)
    precision.remove()
    assert (type(model[0]), set(vars(model[0])), len(model._forward_pre_hooks)) == (zoo.Loud, attributes, 0)
    assert not finite_under_autocast(model)


def test_a_second_apply_replaces_the_first_unless_its_map_is_bad(apply):
    model = zoo.loud_net()
    apply(model, OWN_CODE)
    with pytest.raises(fp16doctor.InputError, match=r"Did you mean '0\.inner'"):
        apply(model, {"modules": {"0.iner": "fp32"}})
    assert finite_under_autocast(model)
    apply(model)
    assert not finite_under_autocast(model)


def test_an_interrupt_leaves_no_autocast_state(apply):
    model = zoo.loud_net()
    precision, before = apply(model, OWN_CODE, catch=True), torch.get_autocast_dtype("cpu")

    def interrupt(*_):
        raise KeyboardInterrupt

    model[0].inner.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt), precision.autocast():
        model(torch.ones(2, 32))
    assert (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")) == (False, before)
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("mode", ["autocast", "master"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_and_around_fp32_code_gives_the_same_gradients(apply, reentrant, mode):
    def gradient(checkpointed):
        model = zoo.loud_net()
        run = (
            (lambda part, x: checkpoint(part, x, use_reentrant=reentrant))
            if checkpointed
            else (lambda part, x: part(x))
        )
        model.forward = lambda x: model[1](run(model[0], x))
        with apply(model, OWN_CODE | {"mode": mode}).autocast():
            loss = run(model, next(zoo.data())[0].requires_grad_()).float().square().mean()
        loss.backward()
        return model[0].inner.weight.grad

    assert torch.equal(gradient(True), gradient(False))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", [{}, {"loss": "fp32"}, {"mode": "master"}])
@pytest.mark.parametrize("wrapped_first", [False, True])
def test_a_static_map_compiles_as_one_graph(apply, backend, options, wrapped_first):
    torch.compiler.reset()
    model, x = zoo.loud_net(), next(zoo.data())[0]
    wanted = model(x)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    if wrapped_first and "mode" in options:
        with pytest.raises(fp16doctor.InputError, match="before DDP"):
            apply(compiled, OWN_CODE | options)
        return
    with apply(compiled if wrapped_first else model, OWN_CODE | options).autocast():
        got = compiled(x)
    got.float().sum().backward()
    assert zoo.relative_error(got.detach(), wanted.detach()) < 0.01


def test_an_in_place_change_reaches_the_caller_when_compiled_too(apply):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.relu = nn.ReLU(inplace=True)

        def forward(self, x):
            h = x @ x
            self.relu(h)
            return h

    model = Net()
    with apply(model, {"modules": {"relu": "fp32"}}).autocast():
        result = torch.compile(model, fullgraph=True, backend="aot_eager")(torch.tensor([[0.0, -1.0], [1.0, 0.0]]))
    assert result.tolist() == [[0, 0], [0, 0]]


def test_the_environment_can_make_it_all_plain_fp32(apply, monkeypatch):
    monkeypatch.setenv("FP16DOCTOR", "off")
    model, plain = zoo.loud_net(), zoo.loud_net()
    precision = apply(model, {"mode": "master"}, catch=True)
    losses = zoo.train(model, precision, precision.prepare(torch.optim.Adam(model.parameters())), zoo.data(5))
    assert losses == zoo.train_fp32(plain, torch.optim.Adam(plain.parameters()), zoo.data(5))


@pytest.mark.slow
def test_training_code_loads_no_optuna_typer_or_rich_and_warns_once_of_slow_hardware():
    program = """
import sys, torch, fp16doctor
torch.cpu.get_capabilities, torch.cuda.is_available = dict, bool
for _ in range(2):
    fp16doctor.apply(torch.nn.Linear(2, 2), catch=True)
print({"optuna", "typer", "rich"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-Walways", "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "set()"
    assert result.stderr.count("FP16 will be slower") == 1


@dataclasses.dataclass
class Cursor:
    x: torch.Tensor
    position: int = 0


class Advancing(nn.Linear):
    def forward(self, as_list, as_dict, as_object, untouched):
        as_list[1] += 1
        as_dict["phase"], as_dict["shape"] = "decode", (1, 2)
        as_object.position += 1
        return super().forward(as_list[0] + as_dict["x"] + as_object.x + untouched["inner"][0])


def test_compiled_code_passes_back_a_replaced_item_that_is_no_tensor(apply):
    model, x = Advancing(4, 4), torch.ones(4).half()
    given = [x, 0], {"x": x, "phase": "prefill", "shape": (0, 0)}, Cursor(x), {"inner": (inner := [x, None])}
    with apply(model, {"modules": {"": "fp32"}}).autocast():
        torch.compile(model, fullgraph=True, backend="aot_eager")(*given)
    assert (given[0][1], given[1]["phase"], given[1]["shape"], given[2].position) == (1, "decode", (1, 2), 1)
    assert all(kept is x for kept in (given[0][0], given[1]["x"], given[2].x, inner[0]))
    assert given[3]["inner"] is inner
