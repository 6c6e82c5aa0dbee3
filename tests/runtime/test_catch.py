import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp16doctor import TrainingFault
from fp16doctor.torch_support import private
from tests import zoo


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-3)


def run_case(apply, name, steps, **options):
    case = zoo.case(name)
    torch.manual_seed(0)
    model = case.build_model()
    precision = apply(model, **options)
    optimizer = getattr(case, "build_optimizer", adam)(model)
    return model, precision, zoo.train(model, precision, optimizer, itertools.islice(case.batches(), steps), case.loss)


def wide(precision):
    """The promoted modules, and "fp32" if the loss code was."""
    default = "fp32" if precision.map.half_weights else "fp16"
    return {name for name, each in precision.map.modules.items() if each == "fp32"} | {precision.map.loss} - {default}


def test_a_late_overflow_costs_one_step_and_ends_at_fp32s_loss(apply):
    _, precision, losses = run_case(apply, "late_overflow", 300, catch=True)
    _, plain, plain_losses = run_case(apply, "late_overflow", 300)
    case = zoo.case("late_overflow")
    torch.manual_seed(0)
    model = case.build_model()
    wanted = zoo.train_fp32(model, adam(model), itertools.islice(case.batches(), 300), case.loss)
    assert wide(precision) == {"4.project"}
    assert precision.stats() == {"scale": 65536, "steps": 300, "skipped_steps": 1, "promotions": 1}
    assert zoo.mean(losses[-20:]) == pytest.approx(zoo.mean(wanted[-20:]), rel=0.03)
    assert plain.stats()["skipped_steps"] > 150
    assert torch.tensor(plain_losses[-100:]).isnan().all()


@pytest.mark.parametrize(
    ("name", "promoted"),
    [
        ("rare_batch", {"0"}),
        ("attention_logits", {"blocks.2.attn"}),
        ("mask_added_twice", {"attn"}),
        ("eps_rounds_to_zero", {"level"}),
        ("silent_norm", {"norm"}),
        ("root_backward", {"1"}),
        ("variance_cancels", {"1"}),
        ("focal_loss", {"fp32"}),
        ("gram_matrix", {"fp32"}),
        ("no_scale_fits", {"strain.0", "strain.2", "strain.4"}),
        ("tiny_gradients", set()),
    ],
)
def test_the_smallest_part_is_promoted_and_every_weight_then_learns(apply, name, promoted):
    model, precision, _ = run_case(apply, name, 20, catch=True)
    assert wide(precision) == promoted
    assert all(buffer.isfinite().all() for buffer in model.buffers())
    assert all(each.grad.isfinite().all() and each.grad.any() for each in model.parameters() if each.dim() > 1)


@pytest.mark.parametrize("name", zoo.HEALTHY)
def test_a_healthy_model_is_never_promoted_even_as_its_scaler_backs_off(apply, name):
    _, precision, _ = run_case(apply, name, 36, precision_map={"scaler": {"init_scale": 2**26}}, catch=True)
    assert 0 < precision.stats()["skipped_steps"] < 16
    assert wide(precision) == set()


def test_a_non_finite_loss_with_finite_gradients_is_caught(apply):
    def loss(model, batch):
        logits = model(batch[0])
        return nn.functional.cross_entropy(logits, batch[1]) + (logits.detach().abs() * 6e4 * 30).mean()

    model = zoo.mlp()
    precision = apply(model, catch=True)
    assert torch.tensor(zoo.train(model, precision, adam(model), zoo.data(3), loss)).isfinite().tolist() == [0, 1, 1]
    assert wide(precision) == {"fp32"}


def test_a_rare_fault_in_the_loss_code_is_placed_when_it_comes_again(apply):
    steps = itertools.count(1)

    def loss(model, batch):
        logits = model(batch[0])
        gain = 6e4 if next(steps) % 7 == 0 else 1.0
        return nn.functional.cross_entropy(logits * gain * 50 / gain / 50, batch[1])

    model = zoo.mlp()
    precision = apply(model, {"scaler": {"init_scale": 64}}, catch=True)
    zoo.train(model, precision, adam(model), zoo.data(30), loss)
    assert (wide(precision), precision.stats()["skipped_steps"], precision.stats()["scale"]) == ({"fp32"}, 2, 64)


def test_a_bad_step_changes_no_weight_statistic_optimizer_state_or_scale(apply):
    model = zoo.loud_net(gain=1.0)
    precision, optimizer = apply(model, catch=True), adam(model)
    zoo.train(model, precision, optimizer, zoo.data(3))
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], precision.scaler.get_scale()])
    model[0].gain = 600.0
    zoo.train(model, precision, optimizer, zoo.data(1))
    after = [model.state_dict(), optimizer.state_dict()["state"], precision.scaler.get_scale()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert precision.map.modules == {"0": "fp32", "0.inner": "fp16"}


@pytest.mark.parametrize("fault", ["data", "module", "loss"])
def test_faults_that_fp32_has_too_promote_nothing_and_end_in_an_error_with_the_place(apply, fault):
    class Root(nn.Module):
        def forward(self, x):
            return (x - 5).sqrt()

    model = nn.Sequential(*zoo.mlp(), Root() if fault == "module" else nn.Identity())
    batches = ((x * (torch.nan if fault == "data" else 1), label) for x, label in zoo.data(30))
    loss = (lambda model, batch: (model(batch[0]) * 0).sqrt().sum()) if fault == "loss" else zoo.classify
    precision = apply(model, {"scaler": {"init_scale": 1024}}, catch=True, patience=5)
    place = {"data": "module 0.*data", "module": "sqrt in module 5", "loss": "sqrt in the loss code"}[fault]
    with pytest.raises(TrainingFault, match=f"5 bad steps in a row.*{place}"):
        zoo.train(model, precision, adam(model), batches, loss)
    # Nothing was cured, so the scaler has backed off as a stock one does. The fifth bad step raised first.
    # A fault in the backward pass alone looks like a routine overflow at first, which does not count as bad.
    assert (wide(precision), precision.stats()["scale"]) == (set(), 1024 / 2 ** (5 if fault == "loss" else 4))


def test_a_diverging_run_does_not_drift_to_all_fp32(apply):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(8)), nn.LayerNorm(32))
    nn.init.constant_(model[0].bias, 1e7)
    precision = apply(model, catch=True)
    with pytest.raises(TrainingFault):
        zoo.train(model, precision, adam(model), zoo.data(40))
    assert 0 < len(wide(precision)) <= 4


def test_a_switch_is_logged_and_passed_to_the_callback(apply, caplog):
    model, seen = zoo.loud_net(), []
    precision = apply(model, catch=True, on_promote=seen.append)
    zoo.train(model, precision, adam(model), zoo.data(2))
    assert [(each.step, each.module) for each in seen] == [(0, "0")]
    assert "step 0: module 0 now runs in FP32" in caplog.text
    assert "past FP16's 65,504" in precision.map.reasons["0"]


def test_warn_only_reports_and_raise_stops_at_once(apply, caplog):
    model = zoo.loud_net()
    precision = apply(model, catch="warn")
    zoo.train(model, precision, adam(model), zoo.data(15))
    assert (wide(precision), caplog.text.count("mul in module 0")) == (set(), 1)
    with pytest.raises(TrainingFault, match="Step 0: mul in module 0"):
        zoo.train(model, apply(model, catch="raise"), adam(model), zoo.data(1))


@pytest.mark.parametrize("mode", ["autocast", "master", "memory-efficient"])
def test_a_resumed_run_continues_bit_for_bit(apply, mode):
    def start():
        model = zoo.loud_net()
        precision = apply(model, {"mode": mode, "scaler": {"growth_interval": 3, "hysteresis": 2}}, catch=True)
        return model, precision, precision.prepare(adam(model))

    first, file = start(), io.BytesIO()
    zoo.train(*first, zoo.data(10))
    torch.save([each.state_dict() for each in first], file)
    wanted = zoo.train(*first, zoo.data(20, seed=2))
    second = start()
    for each, state in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        each.load_state_dict(state)
    assert zoo.train(*second, zoo.data(20, seed=2)) == wanted
    assert (second[1].stats(), wide(second[1])) == (first[1].stats(), {"0"})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("own_autocast", [False, True])
def test_it_works_with_checkpointing_and_under_the_users_own_autocast(apply, reentrant, own_autocast):
    model = zoo.loud_net(gain=1.0)
    model.forward = lambda x: model[1](checkpoint(model[0], x.requires_grad_(), use_reentrant=reentrant))
    precision, optimizer = apply(model, {"scaler": {"init_scale": 64}}, catch=True), adam(model)
    if own_autocast:
        precision.autocast = lambda: torch.autocast("cpu", torch.float16)
    zoo.train(model, precision, optimizer, zoo.data(2))
    model[0].gain = 600.0
    zoo.train(model, precision, optimizer, zoo.data(4))
    assert (wide(precision), precision.stats()["skipped_steps"]) == ({"0"}, 1)


@pytest.mark.parametrize("wrapped_first", [False, True])
@pytest.mark.slow
def test_a_compiled_model_stays_compiled_past_eight_promotions(apply, wrapped_first):
    torch.compiler.reset()
    torch.manual_seed(0)
    layers = [zoo.Loud(torch.tensor(1.0), width=32) for _ in range(10)]
    model, graphs = nn.Sequential(*layers, nn.Linear(32, 8)), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    precision = apply(compiled if wrapped_first else model, {"scaler": {"init_scale": 8}}, catch=True)
    optimizer = adam(model)
    for layer in layers:
        zoo.train(compiled, precision, optimizer, zoo.data(3))
        layer.gain.fill_(2000.0)
    losses = zoo.train(compiled, precision, optimizer, zoo.data(4))
    assert wide(precision) == {str(index) for index in range(10)}
    assert (precision.stats()["skipped_steps"], len(graphs)) == (10, 11)
    assert torch.tensor(losses[-1]).isfinite()


def test_a_healthy_step_reads_the_device_once_as_gradscaler_does(apply):
    class Reads(private.TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op is torch.ops.aten._local_scalar_dense.default
            return op(*args, **(kwargs or {}))

    model = zoo.loud_net(gain=1.0)
    precision, optimizer = apply(model, {"scaler": {"init_scale": 64}}, catch=True), torch.optim.SGD(model.parameters())
    zoo.train(model, precision, optimizer, zoo.data(2))
    batch = next(zoo.data())
    with Reads() as reads:
        with precision.autocast():
            loss = zoo.classify(model, batch)
        precision.scaler.scale(loss).backward()
        precision.scaler.step(optimizer)
        precision.scaler.update()
    assert reads.count == 1


def test_an_infinity_returned_on_purpose_does_not_stop_the_scaler_backing_off(apply):
    class Masked(nn.Module):
        def forward(self, x):
            return x + torch.arange(8.0).flip(0).clamp(max=1).log()

    model = nn.Sequential(*zoo.mlp(), Masked())
    precision = apply(model, {"scaler": {"init_scale": 2**32}}, catch=True)
    zoo.train(model, precision, adam(model), ((x, label % 7) for x, label in zoo.data(20)))
    assert (wide(precision), 10 < precision.stats()["skipped_steps"] < 18) == (set(), True)


def test_nan_data_that_the_loss_leaves_out_promotes_nothing(apply):
    model = zoo.mlp()
    precision = apply(model, {"scaler": {"init_scale": 64}}, catch=True, patience=3)
    batches = ((x.index_fill(0, torch.tensor(0), torch.nan), label) for x, label in zoo.data(9))
    with pytest.raises(TrainingFault, match="FP16 is not the cause"):
        zoo.train(model, precision, adam(model), batches, lambda model, batch: model(batch[0])[1:].float().mean())
    assert wide(precision) == set()


def test_a_rare_fault_of_the_backward_pass_is_placed_and_the_scale_put_back(apply):
    class Root(nn.Module):
        eps = 1.0

        def forward(self, x):
            return (x * (x > 0) + self.eps).sqrt()

    model = nn.Sequential(*zoo.mlp(), Root())
    precision, optimizer = apply(model, {"scaler": {"init_scale": 64}}, catch=True), adam(model)
    for step, batch in enumerate(zoo.data(30), start=1):
        model[5].eps = 1e-9 if step % 6 == 0 else 1.0
        zoo.train(model, precision, optimizer, [batch])
    assert (wide(precision), precision.stats()["scale"]) == ({"5"}, 64)
