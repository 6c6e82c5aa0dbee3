"""Healthy models that use torch in ways that hooks and dispatch modes stumble over."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import fp16doctor
from tests import zoo


def gradient_penalty(model, batch):
    x = batch[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().sum(-1).mean()


def jacobian(model, batch):
    return torch.func.vmap(torch.func.jacrev(model))(batch[0][:4]).float().square().sum()


def inner_step(model, batch):
    weights = dict(model.named_parameters())

    def loss_at(weights):
        return F.cross_entropy(torch.func.functional_call(model, weights, batch[0]), batch[1])

    slopes = torch.func.grad(loss_at)(weights)
    return loss_at({name: weight - 0.1 * slopes[name] for name, weight in weights.items()})


def forward_mode(model, batch):
    return torch.func.jvp(model, (batch[0],), (torch.ones_like(batch[0]),))[1].float().square().mean()


def conditional(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(torch.cond(logits.sum() > 0, torch.tanh, torch.sigmoid, (logits,)), batch[1])


class Tagged(torch.Tensor):
    """A subclass that only adds behaviour in Python, as MONAI's MetaTensor does."""


def tagged(model, batch):
    return F.cross_entropy(model(batch[0].as_subclass(Tagged)), batch[1])


@pytest.mark.parametrize("loss", [gradient_penalty, jacobian, inner_step, forward_mode, conditional, tagged])
def test_an_unusual_loss_is_safe(loss):
    report = fp16doctor.scan(zoo.mlp(), zoo.data(), loss, steps=2)
    assert report.verdict == "safe", report
    assert 0 < report.gradient_error < 0.02
    assert report.modules[1].activation.max > 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(2, 32))])
def test_a_torchscript_child_with_buffers_is_safe(convert):
    model = nn.Sequential(convert(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))), nn.Linear(32, 8))
    assert fp16doctor.scan(model, zoo.data(), zoo.classify, steps=2).verdict == "safe"


def test_a_fault_is_found_in_a_tensor_subclass_and_under_vmap():
    def mapped(model, batch):
        return torch.func.vmap(model)(batch[0]).float().square().mean()

    for loss in (tagged, mapped):
        model = nn.Sequential(zoo.Loud(), nn.Linear(32, 8))
        # Under vmap a bias is added outside the product, and would make the result FP32.
        model[0].inner.bias = None
        first = fp16doctor.scan(model, zoo.data(), loss, steps=1).findings[0]
        assert (first.code, first.module) == ("OV005", "0")


class Graph:
    """A batch that is no container, and moves itself, as PyG's do."""

    def __init__(self, x, label):
        self.x, self.label = x, label

    def to(self, device):
        return Graph(self.x.to(device), self.label.to(device))


def test_a_batch_object_is_copied_for_each_run():
    def loss(model, graph):
        graph.x = model(graph.x)
        return F.cross_entropy(graph.x, graph.label)

    assert fp16doctor.scan(zoo.mlp(), [Graph(*batch) for batch in zoo.data(2)], loss).verdict == "safe"


def test_a_packed_sequence_is_a_batch():
    batches = [pack_sequence([x[:9], x[9:14]]) for x, _ in zoo.data(2)]
    report = fp16doctor.scan(nn.GRU(32, 8), batches, lambda model, packed: model(packed)[1].float().square().mean())
    assert report.verdict == "safe"


def test_our_scaler_trains_complex_weights_as_fp32_does(apply):
    case = zoo.case("complex_weights")

    def built():
        torch.manual_seed(0)
        model = case.build_model()
        return model, torch.optim.SGD(model.parameters(), 0.1), [torch.randn(32, 16) for _ in range(10)]

    wanted = zoo.train_fp32(*built(), case.loss)
    model, optimizer, batches = built()
    precision = apply(model, {"scaler": {"init_scale": 128}})
    assert zoo.train(model, precision, optimizer, batches, case.loss) == pytest.approx(wanted, rel=0.01)
