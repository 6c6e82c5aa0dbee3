"""A moving average of FP16 weights moves as one in FP64 does, however it is made and updated."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests import zoo

DECAY, STEPS = 0.9995, 60
MASTER = {"mode": "master", "scaler": {"init_scale": 64}}

COPIES = {
    "detach, clone": lambda model: [weight.detach().clone() for weight in model.parameters()],
    "clone, detach": lambda model: [weight.clone().detach().to("cpu") for weight in model.parameters()],
    "data": lambda model: [weight.data.clone() for weight in model.parameters()],
    "state": lambda model: list(copy.deepcopy(model.state_dict()).values()),
    "model": lambda model: list(copy.deepcopy(model).requires_grad_(False).parameters()),
}


def rebind(average, weight):
    average.data = DECAY * average.data + (1 - DECAY) * weight.data


def subtract_in_lists(average, weight):
    averages, weights = [torch.ones(1), average], [torch.ones(1), weight]
    torch._foreach_sub_(averages, torch._foreach_sub(averages, weights), alpha=1 - DECAY)


UPDATES = {
    "lerp": lambda average, weight: average.lerp_(weight, 1 - DECAY),
    "mul, add": lambda average, weight: average.data.mul_(DECAY).add_(weight.data, alpha=1 - DECAY),
    "sub": lambda average, weight: average.sub_((1 - DECAY) * (average - weight)),
    "copy": lambda average, weight: average.copy_(average * DECAY + weight * (1 - DECAY)),
    "foreach": lambda average, weight: torch._foreach_lerp_([average], [weight], 1 - DECAY),
    "rebind": rebind,
    "operators in place": lambda average, weight: average.__imul__(DECAY).__iadd__((1 - DECAY) * weight),
    "foreach, with FP32": subtract_in_lists,
}


def assert_follows_fp64(model, precision, weights, averages, update):
    """FP16 cannot show a move of less than its spacing, so the errors are measured against that."""
    optimizer = precision.prepare(torch.optim.Adam(weights, 1e-3))
    exact = [weight.detach().double() for weight in weights]
    start = exact[0].clone()
    for batch in zoo.data(STEPS):
        zoo.train(model, precision, optimizer, [batch])
        with torch.no_grad():
            update()
            for average, weight in zip(exact, weights, strict=True):
                average.lerp_(weight.double(), 1 - DECAY)
    assert averages[0].dtype == torch.float16
    assert zoo.relative_error(averages[0].detach().double() - start, exact[0] - start) < 0.15


@pytest.mark.parametrize(
    ("made", "updated"), [(made, "lerp") for made in COPIES] + [("model", updated) for updated in list(UPDATES)[1:]]
)
def test_an_average_of_copied_weights_does_not_stall(apply, made, updated):
    model = zoo.mlp()
    precision = apply(model, MASTER)
    weights, averages = list(model.parameters()), COPIES[made](model)
    assert_follows_fp64(model, precision, weights, averages, lambda: list(map(UPDATES[updated], averages, weights)))


@pytest.mark.parametrize("updated", UPDATES)
def test_an_average_from_a_checkpoint_does_not_stall(apply, updated):
    model = zoo.mlp()
    precision = apply(model, MASTER)
    torch.save(COPIES["data"](model), file := io.BytesIO())
    weights, averages = list(model.parameters()), torch.load(io.BytesIO(file.getvalue()))
    assert_follows_fp64(model, precision, weights, averages, lambda: list(map(UPDATES[updated], averages, weights)))


@pytest.mark.parametrize("mode", ["master", "memory-efficient"])
def test_torchs_averaged_model_does_not_stall(apply, mode):
    model = zoo.mlp()
    precision = apply(model, MASTER | {"mode": mode})
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    ema.update_parameters(model)
    weights, averages = list(model.parameters()), list(ema.parameters())
    assert_follows_fp64(model, precision, weights, averages, lambda: ema.update_parameters(model))


class WithTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = zoo.mlp(), zoo.mlp().requires_grad_(False)

    def forward(self, x):
        return self.student(x).clone().mul_(2).add_(1) + 0.1 * self.teacher(x)


def test_a_momentum_encoder_inside_the_model_does_not_stall(apply):
    model = WithTeacher()
    precision = apply(model, MASTER)
    weights, averages = list(model.student.parameters()), list(model.teacher.parameters())
    assert_follows_fp64(model, precision, weights, averages, lambda: list(map(rebind, averages, weights)))
    precision.remove()
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_a_copy_runs_compiles_and_is_saved_as_the_model_is(apply):
    model, x = WithTeacher(), next(zoo.data())[0]
    apply(model, MASTER)
    twin = copy.deepcopy(copy.deepcopy(model))
    assert torch.equal(twin(x), model(x))
    torch.testing.assert_close(torch.compile(twin, fullgraph=True, backend="aot_eager")(x), model(x))
    torch.save(twin.state_dict(), file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), model.state_dict())


def test_a_copy_trains_under_a_map_of_its_own_as_the_model_does(apply):
    def losses(model):
        precision = apply(model, MASTER)
        return zoo.train(model, precision, precision.prepare(torch.optim.Adam(model.parameters())), zoo.data(5))

    model = zoo.mlp()
    apply(model, MASTER)
    assert losses(copy.deepcopy(model)) == losses(zoo.mlp().half())


def test_weights_that_are_swapped_for_a_backup_keep_their_dtype_and_train_on(apply):
    def losses(swaps):
        model = zoo.mlp()
        precision = apply(model, MASTER)
        optimizer = precision.prepare(torch.optim.Adam(model.parameters()))
        for batch in zoo.data(5):
            for weight in model.parameters() if swaps else ():
                weight.data = weight.data.clone()
            yield from zoo.train(model, precision, optimizer, [batch])

    assert list(losses(swaps=True)) == list(losses(swaps=False))


def test_remove_puts_clone_back(apply):
    stock = torch.Tensor.clone
    apply(zoo.mlp(), MASTER).remove()
    assert torch.Tensor.clone is stock
