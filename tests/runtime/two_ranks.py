"""Run by torchrun. Only rank 1 gets the batch that overflows."""

import contextlib
import gc
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel

import fp16doctor
from fp16doctor.records.scaling import ScalerSettings
from fp16doctor.runtime.scaler import adopted
from tests import zoo


def wrap(model, wrapper):
    dtype = torch.float16 if wrapper.endswith("fp16") else None
    if wrapper.startswith("fsdp2"):
        options = {"mesh": dist.init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(dtype)}
        fully_shard(model[0], **options)
        return fully_shard(model, **options)
    if wrapper.startswith("fsdp1"):
        options = {"device_id": torch.device("cpu"), "use_orig_params": True}
        return FullyShardedDataParallel(model, mixed_precision=dtype and MixedPrecision(dtype), **options)
    return DistributedDataParallel(model)


def scales_when_one_shard_overflows(catch):
    """Under FSDP1 each rank checks only its own shard of the gradients."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False))
    model[0].weight.data *= 100
    precision = fp16doctor.apply(model, catch=catch, emulate_cuda=True)
    wrapped = wrap(model, "fsdp1")
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.0)
    zoo.train(wrapped, precision, optimizer, zoo.data(6), lambda _, batch: wrapped(batch[0].abs()).float().mean() * 8)
    precision.remove()
    return precision.stats()


def skips_of_a_sharded_scaler(group):
    """Only rank 1 overflows. Gives each rank's count of skipped steps, and its weight after a fused step."""
    weight = nn.Parameter(torch.zeros(1))
    scaler = adopted(ShardedGradScaler("cpu", process_group=group), ScalerSettings(), True)
    scaler.scale(weight.sum() * (torch.inf if dist.get_rank() == 1 else 1.0)).backward()
    scaler.step(torch.optim.SGD([weight], 1.0, fused=True))
    scaler.update()
    dist.all_gather_object(outcomes := [None, None], [scaler.skipped_steps, weight.item()])
    return outcomes


def run(wrapper, mode, wrapped_first):
    model, promotions = zoo.loud_net(gain=1.0), []

    if wrapper.endswith("fp16"):
        # Torch's BatchNorm takes no FP16 weights beside FP32 statistics.
        model[2] = nn.LayerNorm(64)

    def apply(target):
        given = {"schema": 1, "mode": mode, "modules": {"4": "fp32"}, "scaler": {"init_scale": 64}}
        given["rescale"] = {"1": {"output": 4}, "0": {"gradient": 2}}
        return fp16doctor.apply(target, given, catch=True, on_promote=promotions.append, emulate_cuda=True)

    precision = None if wrapped_first else apply(model)
    wrapped = wrap(model, wrapper)
    precision = precision or apply(wrapped)
    loud = dist.get_rank() == 1
    batches = [
        (x * (600 if loud and step % 4 == 3 else 1), y) for step, (x, y) in enumerate(zoo.data(10, dist.get_rank()))
    ]
    zoo.train(wrapped, precision, precision.prepare(torch.optim.Adam(model.parameters())), batches)
    with FullyShardedDataParallel.summon_full_params(wrapped) if "fsdp1" in wrapper else contextlib.nullcontext():
        weights = [weight.full_tensor() if "fsdp2" in wrapper else weight.clone() for weight in model.parameters()]
    result = {
        "promotions": [[each.step, each.module] for each in promotions],
        "scale": precision.stats()["scale"],
        "skipped": precision.stats()["skipped_steps"],
        "weights": sum(float(each.detach().double().sum()) for each in weights),
        "finite": all(bool(each.isfinite().all()) for each in model.buffers()),
    }
    precision.remove()
    return result


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {name: run(*arguments) for name, arguments in json.loads(sys.argv[1]).items()}
    results["one shard overflows"] = [scales_when_one_shard_overflows(catch) for catch in (False, True)]
    results["sharded scaler"] = [skips_of_a_sharded_scaler(group) for group in (None, dist.new_subgroups(1)[0])]
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    # Gloo aborts at exit if a wrapper outlives its process group.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
