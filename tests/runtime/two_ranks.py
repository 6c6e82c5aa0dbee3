"""Run by torchrun. Only rank 1 gets the batch that overflows."""

import gc
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp16doctor
from tests import zoo


def run(wrapper, mode, wrapped_first):
    model, promotions = zoo.loud_net(gain=1.0), []

    def apply(target):
        given = {"schema": 1, "mode": mode, "modules": {"4": "fp32"}, "scaler": {"init_scale": 64}}
        return fp16doctor.apply(target, given, catch=True, on_promote=promotions.append, emulate_cuda=True)

    precision = None if wrapped_first else apply(model)
    if wrapper == "fsdp":
        mesh = dist.init_device_mesh("cpu", (2,))
        fully_shard(model[0], mesh=mesh)
        wrapped = fully_shard(model, mesh=mesh)
    else:
        wrapped = DistributedDataParallel(model)
    precision = precision or apply(wrapped)
    loud = dist.get_rank() == 1
    batches = [
        (x * (600 if loud and step % 4 == 3 else 1), y) for step, (x, y) in enumerate(zoo.data(10, dist.get_rank()))
    ]
    zoo.train(wrapped, precision, precision.prepare(torch.optim.Adam(model.parameters())), batches)
    weights = [each.full_tensor() if wrapper == "fsdp" else each for each in model.parameters()]
    result = {
        "promotions": [[each.step, each.module] for each in promotions],
        "skipped": precision.stats()["skipped_steps"],
        "weights": sum(float(each.detach().double().sum()) for each in weights),
        "finite": all(bool(each.isfinite().all()) for each in model.buffers()),
    }
    precision.remove()
    return result


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {name: run(*arguments) for name, arguments in json.loads(sys.argv[1]).items()}
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    # Gloo aborts at exit if a wrapper outlives its process group.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
