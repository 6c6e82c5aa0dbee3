"""A map's error and cost, measured in a plain loop with none of the tuner's code."""

import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import fp16doctor
from tests import zoo


def _built(name):
    case = zoo.case(name)
    torch.manual_seed(0)
    return case, case.build_model()


def worst_gradient_error(name, precision_map, steps):
    """Of any weight matrix, at the map's initial scale, on batches that the tuner has not seen."""
    (case, wanted_model), (_, model) = _built(name), _built(name)
    precision = fp16doctor.apply(model, precision_map, emulate_cuda=True)
    torch.manual_seed(99)
    errors = []
    try:
        for step, batch in enumerate(itertools.islice(case.batches(), steps)):
            for each, region, scale in (
                (wanted_model, torch.enable_grad, 1),
                (model, precision.autocast, precision_map.scaler.init_scale),
            ):
                torch.manual_seed(step)
                each.zero_grad()
                with region():
                    loss = case.loss(each, batch)
                (loss.float() * scale).backward()
            pairs = zip(model.parameters(), wanted_model.parameters(), strict=True)
            errors += [zoo.relative_error(got.grad / scale, wanted.grad) for got, wanted in pairs if got.dim() > 1]
    finally:
        precision.remove()
    return torch.tensor(errors).max().item()


def flop_share(name, precision_map):
    flops = {torch.float16: 0, torch.float32: 0}

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if formula := flop_registry.get(op.overloadpacket):
                flops[args[0].dtype] += formula(*args, **(kwargs or {}), out_val=result)
            return result

    case, model = _built(name)
    precision, batch = fp16doctor.apply(model, precision_map, emulate_cuda=True), next(case.batches())
    with precision.autocast(), Counter():
        case.loss(model, batch)
    precision.remove()
    return flops[torch.float32] / sum(flops.values())
