"""One layer patches torch, each thing once, and its listeners can be combined."""

import sys

import pytest
import torch

from fp16doctor.emulation.switch import as_on_a_gpu
from fp16doctor.listeners.capture.capture import Capture
from fp16doctor.listeners.run.listener import RunListener
from fp16doctor.listeners.run.precision import ScriptPrecision
from fp16doctor.listeners.watch.listener import WatchListener
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.loop.patching import Point
from fp16doctor.records.map_file import as_map
from tests import zoo


@pytest.fixture
def loop():
    made = Loop(stop=lambda: pytest.fail("stopped"))
    yield made
    made.close()


def torchs_attributes():
    """Those of each of its modules, and of each class that they define."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = [value for module in modules for value in list(vars(module).values()) if issubclass(type(value), type)]
    owners = {id(one): one for one in (*modules, *classes)}
    return {(key, name): value for key, owner in owners.items() for name, value in list(vars(owner).items())}


def our_wrappers(value):
    """How many of our functions lie around this one."""
    count, value = 0, getattr(value, "__func__", value)
    while value is not None:
        count += "fp16doctor/loop" in getattr(getattr(value, "__code__", None), "co_filename", "")
        value = getattr(value, "__dict__", {}).get("__wrapped__")
    return count


def test_with_every_listener_at_once_each_thing_is_patched_once_and_then_put_back():
    def everything():
        loop = Loop(stop=lambda: pytest.fail("stopped"))
        Capture(1, device="cpu").listen(loop)
        WatchListener(loop, loop.stop)
        RunListener(loop, ScriptPrecision(as_map({"schema": 1})), pytest.fail, True)
        return loop

    # The first time imports what it needs.
    everything().close()
    before, loop = torchs_attributes(), everything()
    changed = [value for key, value in torchs_attributes().items() if value is not before.get(key)]
    loop.close()
    assert max(map(our_wrappers, changed)) == 1
    assert [
        key[1] for key, value in torchs_attributes().items() if callable(value) and value is not before.get(key)
    ] == []


def test_uses_of_a_point_may_end_in_any_order():
    class Owner:
        name = staticmethod(lambda: "")

    point, stock = Point(Owner, "name"), Owner.name
    first, second = (
        point.around(lambda inner: inner() + "a", is_outermost=True),
        point.around(lambda inner: inner() + "b"),
    )
    first.__enter__()
    with second:
        assert Owner.name() == "ba"
        first.__exit__(None, None, None)
        assert Owner.name() == "b"
    assert Owner.name is stock


def test_a_step_is_told_as_events_and_a_subclass_of_the_scaler_is_heard_once(loop):
    def heard(event):
        seen.append(type(event).__name__)
        return event.proceed() if isinstance(event, events.Call) else None

    seen, model = [], zoo.mlp()
    kinds = [
        "Block",
        "ModuleCall",
        "Scale",
        "Backward",
        "ScalerStep",
        "Unscale",
        "StepBegins",
        "StepEnded",
        "ScalerUpdate",
    ]
    for kind in kinds:
        loop.on(getattr(events, kind), heard)

    class Later(torch.amp.GradScaler):
        def scale(self, outputs):
            return super().scale(outputs)

        def update(self):
            pass

    scaler = Later("cpu", 1.0)
    with torch.autocast("cpu", torch.float16):
        loss = zoo.classify(model, next(zoo.data()))
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()
    assert seen == kinds


def test_watch_can_listen_to_a_run_under_a_map(loop):
    loop.hold(as_on_a_gpu("cpu"))
    RunListener(loop, ScriptPrecision(as_map({"schema": 1, "modules": {"0": "fp32"}})), pytest.fail, False)
    watch, model = WatchListener(loop, lambda: None), zoo.loud_net()
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", 64.0)
    for batch in zoo.data(3):
        with torch.autocast("cpu", torch.float16):
            loss = zoo.classify(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (watch.seen.steps, watch.tracer.saw_fp16, bool(loss.isfinite())) == (3, True, True)
