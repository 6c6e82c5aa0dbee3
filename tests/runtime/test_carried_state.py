"""After a cure, training goes on from the state that the model had before the bad step."""

import types

import pytest
import torch
from torch import nn

from tests import zoo

BAD_STEP, STEPS = 6, 12
SCALER = {"scaler": {"init_scale": 16}}


class Recurrent(nn.Module):
    """Its own product overflows at a large `gain`, and reaches the state that it carries in an attribute."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.head, self.gain = nn.Linear(32, 32), nn.Linear(32, 8), 1.0
        self.start()

    def start(self):
        self.hidden = torch.zeros(32, 32)

    def advanced(self, x, hidden):
        return self.cell(x) * self.gain / self.gain + 0.8 * hidden.detach()

    def advance(self, x):
        self.hidden = self.advanced(x, self.hidden)
        return self.hidden

    def forward(self, x):
        return self.head(self.advance(x))


class Lazy(Recurrent):
    def start(self):
        pass

    def advance(self, x):
        self.hidden = self.advanced(x, getattr(self, "hidden", torch.zeros(32, 32)))
        return self.hidden


class InTuple(Recurrent):
    def start(self):
        self.state = None

    def advance(self, x):
        self.state = (self.advanced(x, self.state[0] if self.state else torch.zeros(32, 32)), x)
        return self.state[0]


class InHelper(Recurrent):
    def start(self):
        self.memory = types.SimpleNamespace(layers={"top": torch.zeros(32, 32)})

    def advance(self, x):
        self.memory.layers["top"] = self.advanced(x, self.memory.layers["top"])
        return self.memory.layers["top"]


class InPlace(Recurrent):
    def advance(self, x):
        hidden = self.advanced(x, self.hidden[:32])
        self.hidden[:32] = hidden.detach()
        return hidden


class InLargeBuffer(InPlace):
    def start(self):
        self.register_buffer("hidden", torch.zeros(4096, 32))


def losses_in_fp32(model, loss=zoo.classify):
    """With the bad step's batch left out."""
    batches = [batch for step, batch in enumerate(zoo.data(STEPS)) if step != BAD_STEP]
    return zoo.train_fp32(model, torch.optim.SGD(model.parameters(), 0.1), batches, loss)


def losses_under_catch(model, precision, loss=zoo.classify):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for step, batch in enumerate(zoo.data(STEPS)):
        model.gain = 1e6 if step == BAD_STEP else 1.0
        losses += zoo.train(model, precision, optimizer, [batch], loss)
    assert (precision.stats()["skipped_steps"], precision.map.modules[""]) == (1, "fp32")
    return losses[:BAD_STEP] + losses[BAD_STEP + 1 :]


@pytest.mark.parametrize("kind", [Recurrent, Lazy, InTuple, InHelper, InPlace, InLargeBuffer])
def test_state_that_the_model_carries_is_put_back(apply, kind, caplog):
    model = kind()
    losses = losses_under_catch(model, apply(model, SCALER, catch=True))
    assert losses == pytest.approx(losses_in_fp32(kind()), rel=2e-3)
    assert "the data" not in caplog.text


class Stateless(Recurrent):
    def forward(self, x, hidden):
        hidden = self.advanced(x, hidden)
        return self.head(hidden), hidden


def carrying_loss():
    state = [torch.zeros(32, 32)]

    def loss(model, batch):
        logits, state[0] = model(batch[0], hidden=state[0].detach())
        return nn.functional.cross_entropy(logits, batch[1])

    return loss


def test_state_that_the_loop_carries_is_put_back(apply):
    model = Stateless()
    losses = losses_under_catch(model, apply(model, SCALER, catch=True), carrying_loss())
    assert losses == pytest.approx(losses_in_fp32(Stateless(), carrying_loss()), rel=2e-3)


def test_a_batch_of_nan_costs_one_step_and_is_called_what_it_is(apply, caplog):
    model, batches = Recurrent(), list(zoo.data(STEPS))
    batches[BAD_STEP][0][0, 0] = torch.nan
    precision = apply(model, SCALER, catch=True)
    losses = zoo.train(model, precision, torch.optim.SGD(model.parameters(), 0.1), batches)
    assert losses[:BAD_STEP] + losses[BAD_STEP + 1 :] == pytest.approx(losses_in_fp32(Recurrent()), rel=2e-3)
    assert ("the data" in caplog.text, precision.map.modules) == (True, {})


def test_infinite_constants_and_a_log_are_left_as_the_bad_step_made_them(apply):
    class Logging(Recurrent):
        def forward(self, x):
            self.log.append((logits := super().forward(x)).detach())
            return logits

    model = Logging()
    model.log, model.mask, model.bounds = [], torch.full((4, 4), -torch.inf).triu(1), torch.full((4,), torch.inf)
    losses_under_catch(model, apply(model, SCALER, catch=True))
    assert [bool(logits.isfinite().all()) for logits in model.log] == [step != BAD_STEP for step in range(STEPS)]
    assert torch.equal(model.mask, torch.full((4, 4), -torch.inf).triu(1))
    assert model.bounds.isposinf().all()


@pytest.mark.parametrize("kind", [Recurrent, Lazy, InTuple, InPlace, InLargeBuffer])
def test_a_fault_in_the_very_first_step_costs_only_that_step(apply, kind):
    model = kind()
    precision, model.gain = apply(model, SCALER, catch=True), 1e6
    losses = zoo.train(model, precision, torch.optim.SGD(model.parameters(), 0.1), zoo.data(4))
    assert torch.tensor(losses).isfinite().tolist() == [False, True, True, True]
