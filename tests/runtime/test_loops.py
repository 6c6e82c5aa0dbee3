"""Catch finds and cures a fault in the loops that people write."""

import copy
import threading

import pytest
import torch
from torch import nn

from tests import zoo

LOW_SCALE = {"scaler": {"init_scale": 64}}


def promoted(precision):
    return {name for name, wanted in precision.map.modules.items() if wanted == "fp32"}


def test_a_loop_that_drops_non_finite_losses_is_cured_and_its_statistics_restored(apply):
    model, dropped = zoo.loud_net(gain=1.0), 0
    precision, optimizer = apply(model, LOW_SCALE, catch=True), torch.optim.Adam(model.parameters())
    for step, batch in enumerate(zoo.data(30)):
        model[0].gain = 600.0 if step >= 5 else 1.0
        optimizer.zero_grad()
        with precision.autocast():
            loss = zoo.classify(model, batch)
        if not loss.isfinite():
            dropped += 1
            continue
        precision.scaler.scale(loss).backward()
        precision.scaler.step(optimizer)
        precision.scaler.update()
    assert (promoted(precision), dropped) == ({"0"}, 3)
    assert model[2].running_mean.isfinite().all()


@pytest.mark.parametrize("faulty", [0, 1])
def test_of_two_models_under_one_loss_the_one_at_fault_is_promoted(apply, faulty):
    models = [nn.Sequential(zoo.Loud(1.0)), zoo.loud_net(gain=1.0)]
    first, second = (apply(model, LOW_SCALE, catch=True) for model in models)
    optimizer = torch.optim.Adam(nn.ModuleList(models).parameters())

    def loss(_, batch):
        with second.autocast():
            return zoo.classify(models[1], (models[0](batch[0]), batch[1]))

    zoo.train(None, first, optimizer, zoo.data(4), loss)
    models[faulty][0].gain = 600.0
    losses = zoo.train(None, first, optimizer, zoo.data(4), loss)
    assert [promoted(first), promoted(second)] == [{"0"} if index == faulty else set() for index in (0, 1)]
    assert torch.tensor(losses).isfinite().tolist() == [False, True, True, True]
    assert first.scaler.get_scale() == 64


def test_a_gan_with_two_optimizers_and_a_gradient_penalty_is_cured(apply):
    gan = nn.ModuleDict({"generator": nn.Linear(32, 32), "critic": zoo.loud_net(gain=1.0)})
    precision = apply(gan, LOW_SCALE, catch=True)
    scaler, optimizers = precision.scaler, {name: torch.optim.Adam(part.parameters()) for name, part in gan.items()}
    for step, (x, _) in enumerate(zoo.data(12)):
        gan.critic[0].gain = 600.0 if step >= 4 else 1.0
        for name, optimizer in optimizers.items():
            gan.zero_grad()
            with precision.autocast():
                fake = gan.generator(x)
                loss = gan.critic(fake).float().square().mean()
            if name == "critic":
                (slope,) = torch.autograd.grad(scaler.scale(loss), fake, create_graph=True)
                loss = loss + (slope.float() / scaler.get_scale()).square().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
        scaler.update()
    assert (promoted(precision), precision.stats()["skipped_steps"]) == ({"critic.0"}, 1)


def test_an_ema_copy_follows_a_promotion(apply):
    model = zoo.loud_net()
    precision = apply(model, LOW_SCALE, catch=True)
    average, x = copy.deepcopy(model).eval(), next(zoo.data())[0]
    with precision.autocast(), torch.no_grad():
        assert average(x).isnan().any()
    zoo.train(model, precision, torch.optim.Adam(model.parameters()), zoo.data(2))
    with precision.autocast(), torch.no_grad():
        assert average(x).isfinite().all()


def test_a_lazy_layer_keeps_its_entry_after_its_first_call(apply):
    model = nn.Sequential(nn.LazyLinear(8))
    with apply(model, {"modules": {"0": "fp32"}}).autocast():
        assert [model(torch.ones(2, 4)).dtype for _ in range(2)] == [torch.float32] * 2


class OnThreads(nn.DataParallel):
    """What DataParallel does on two GPUs: shallow replicas, on threads that inherit only whether autocast is on."""

    def forward(self, x):
        enabled, with_grad, results = torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), {}

        def work(index, replica, part):
            torch.set_grad_enabled(with_grad)
            torch.set_autocast_dtype("cpu", torch.float16)
            with torch.autocast("cpu", enabled=enabled):
                results[index] = replica(part)

        threads = [threading.Thread(target=work, args=(at, self.replica(), part)) for at, part in enumerate(x.chunk(2))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return torch.cat([results[0], results[1]])

    def replica(self):
        replicas = {module: module._replicate_for_data_parallel() for module in self.module.modules()}
        for module, replica in replicas.items():
            replica._modules.update({key: replicas[child] for key, child in module._modules.items()})
            for key, weight in module._parameters.items():
                setattr(replica, key, weight.clone())
        return replicas[self.module]


@pytest.mark.parametrize(
    ("given", "catch"),
    [({"loss": "fp32", "modules": {"0": "fp32"}}, False), ({}, True), ({"mode": "master"}, True)],
)
def test_a_map_and_catch_hold_on_data_parallels_threads(apply, given, catch):
    torch.manual_seed(0)
    model, dtypes = nn.Sequential(zoo.Loud(), nn.Linear(32, 8)), []
    precision = apply(model, LOW_SCALE | given, catch=catch)
    model[1].register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    losses = zoo.train(
        OnThreads(model), precision, precision.prepare(torch.optim.Adam(model.parameters())), zoo.data(4)
    )
    assert (promoted(precision), dtypes[-1]) == ({"0"}, torch.float16)
    assert torch.tensor(losses[1:]).isfinite().all()


@pytest.mark.parametrize("kind", ["copy", "own apply"])
def test_a_teacher_under_no_grad_is_cured(apply, kind):
    student = zoo.loud_net(gain=1.0)
    precision = apply(student, LOW_SCALE, catch=True)
    teacher = copy.deepcopy(student) if kind == "copy" else zoo.loud_net(gain=1.0)
    teachers = precision if kind == "copy" else apply(teacher, catch=True)

    def loss(_, batch):
        with torch.no_grad():
            target = teacher(batch[0])
        return nn.functional.mse_loss(student(batch[0]), target)

    optimizer = torch.optim.Adam(student.parameters())
    zoo.train(student, precision, optimizer, zoo.data(3), loss)
    teacher.eval()[0].gain = 600.0
    assert torch.tensor(zoo.train(student, precision, optimizer, zoo.data(5), loss)[2:]).isfinite().all()
    assert (promoted(teachers), precision.map.loss) == ({"0"}, "fp16")


def test_buffers_that_were_poisoned_before_the_step_began_are_put_back(apply):
    model = zoo.loud_net(gain=1.0)
    precision, optimizer = apply(model, LOW_SCALE, catch=True), torch.optim.Adam(model.parameters())
    for step, batch in enumerate(zoo.data(6)):
        model[0].gain = 600.0 if step >= 3 else 1.0
        with torch.no_grad(), precision.autocast():
            model(batch[0])
        zoo.train(model, precision, optimizer, [batch])
    assert promoted(precision) == {"0"}
    assert model[2].running_var.isfinite().all()


def test_a_parametrization_can_be_removed_from_a_mapped_module(apply):
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    precision = apply(model, {"modules": {"0": "fp32"}})
    nn.utils.parametrize.remove_parametrizations(model[0], "weight")
    with precision.autocast():
        assert model(torch.ones(2, 4)).dtype == torch.float32
