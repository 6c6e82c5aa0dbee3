import copy
import pickle

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from fp16doctor.emulation.switch import cuda_numerics
from fp16doctor.records.scaling import ScalerSettings
from fp16doctor.runtime.scaler import Scaler, adopted
from tests import zoo

seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)


def scales(scaler, overflows, **options):
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, seen = torch.optim.SGD([weight], 1.0, **options), []
    for overflows_now in overflows:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * (torch.inf if overflows_now else -1.0)).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(scaler.get_scale())
    assert weight.item() == overflows.count(False)
    return seen


@seeded
@given(st.lists(st.booleans(), max_size=30), st.integers(1, 5), st.booleans())
def test_with_no_hysteresis_or_bounds_it_is_torchs_scaler(overflows, interval, fused):
    ours = Scaler(ScalerSettings(growth_interval=interval, min_scale=2.0**-100), "cpu")
    stock = torch.amp.GradScaler("cpu", growth_interval=interval)
    assert scales(ours, overflows, fused=fused) == scales(stock, overflows)


@seeded
@given(st.lists(st.booleans(), max_size=40), st.integers(1, 4), st.integers(1, 3))
def test_it_follows_a_simple_model_of_hysteresis_floor_and_ceiling(overflows, interval, hysteresis):
    exponent, wanted = 4, []
    for step, overflow in enumerate(overflows):
        streak = next((back for back in range(step + 1) if overflows[step - back] != overflow), step + 1)
        exponent += -(streak >= hysteresis) if overflow else streak % interval == 0
        exponent = min(max(exponent, 2), 6)
        wanted.append(2.0**exponent)
    assert scales(Scaler(ScalerSettings(16, 2, 0.5, interval, hysteresis, 4, 64), "cpu"), overflows) == wanted


def test_it_loads_a_stock_scalers_state_and_keeps_its_own_floor():
    stock, ours = torch.amp.GradScaler("cpu", 64, growth_interval=3), Scaler(ScalerSettings(min_scale=32), "cpu")
    scales(stock, [False, False])
    ours.load_state_dict(stock.state_dict())
    assert scales(ours, [False, True, True, True]) == [128, 64, 32, 32]


@pytest.mark.parametrize("mode", ["autocast", "master", "memory-efficient"])
@pytest.mark.parametrize("catch", [False, True])
def test_accumulation_clipping_groups_and_schedulers_with_two_optimizers_match_fp32(apply, mode, catch):
    def run(model, precision):
        groups = [{"params": model[0].parameters(), "lr": 0.3}, {"params": model[2].parameters()}]
        optimizers = [
            torch.optim.SGD(groups, 0.5, momentum=0.9),
            torch.optim.AdamW(model[4].parameters(), 0.01, fused=True),
        ]
        scaler = precision.scaler if precision else torch.amp.GradScaler("cpu", enabled=False)
        optimizers = [precision.prepare(each) if precision else each for each in optimizers]
        schedule, norms = torch.optim.lr_scheduler.StepLR(optimizers[0], 2, 0.5), []
        for index, batch in enumerate(zoo.data(12), start=1):
            with precision.autocast() if precision else torch.enable_grad():
                loss = zoo.classify(model, batch)
            scaler.scale(loss).backward()
            if index % 2 == 0:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)))
                for optimizer in optimizers:
                    scaler.step(optimizer)
                    optimizer.zero_grad(set_to_none=index % 4 == 0)
                scaler.update()
                schedule.step()
        return norms, torch.cat([weight.detach().flatten() for weight in model.parameters()])

    model = zoo.mlp()
    start = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    wanted_norms, wanted = run(copy.deepcopy(model), None)
    norms, got = run(model, apply(model, {"mode": mode, "scaler": {"init_scale": 1024}}, catch=catch))
    assert norms == pytest.approx(wanted_norms, rel=0.02)
    assert zoo.relative_error(got - start, wanted - start) < 0.05


@pytest.mark.parametrize("sparse", [False, True])
def test_bfloat16_gradients_are_unscaled_and_checked_though_cudas_kernel_refuses_them(sparse):
    table = torch.nn.Embedding(4, 2, sparse=sparse, dtype=torch.bfloat16)
    scaler, optimizer = Scaler(ScalerSettings(), "cpu"), torch.optim.SGD(table.parameters(), 1.0)
    table.weight.data.zero_()
    with cuda_numerics():
        for factor in (0.5, torch.inf):
            optimizer.zero_grad()
            scaler.scale(table(torch.tensor([1])).float().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (table.weight[1].tolist(), scaler.skipped_steps) == ([-0.5, -0.5], 1)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*CUDA is not available")
@pytest.mark.parametrize("stock", [ShardedGradScaler, torch.cuda.amp.GradScaler])
def test_an_adopted_scaler_keeps_its_class_takes_our_settings_and_pickles_as_stock(stock):
    settings = ScalerSettings(8.0, growth_factor=4.0, backoff_factor=0.5, growth_interval=2)
    scaler = stock()
    scaler._device = "cpu"
    assert isinstance(adopted(scaler, settings, True), stock)
    assert scales(scaler, [False, False, True]) == [8, 32, 16]
    assert type(pickle.loads(pickle.dumps(scaler))) is stock


def test_an_adopted_sharded_scaler_takes_fp16_gradients():
    weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float16))
    scaler = adopted(ShardedGradScaler("cpu"), ScalerSettings(8.0), True)
    scaler.scale(weight.float().sum()).backward()
    scaler.step(torch.optim.SGD([weight], 1.0))
    assert weight.item() == -1


def test_a_scale_that_is_set_by_hand_grows_when_torchs_does():
    def after_setting(scaler):
        scales(scaler, [False, False])
        scaler.update(16.0)
        return scales(scaler, [False] * 4)

    stock = torch.amp.GradScaler("cpu", growth_interval=3)
    assert after_setting(Scaler(ScalerSettings(growth_interval=3), "cpu")) == after_setting(stock)
