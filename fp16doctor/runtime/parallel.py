"""How a model is spread over processes."""

import contextlib
import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fp16doctor.torch_support import private

Message = TypeVar("Message")


def is_distributed() -> bool:
    """Whether this process is one of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    """This process's rank. Before there is a process group, a launcher's variable gives it."""
    if is_distributed():
        return dist.get_rank()
    return max(int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))), 0)


def is_fsdp2_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it. By name, since importing FSDP takes seconds."""
    return "FSDPModule" in [cls.__name__ for cls in type(module).__mro__]


def is_sharded_scaler(scaler: torch.amp.GradScaler) -> bool:
    """Whether it is a ShardedGradScaler, which takes FP16 gradients. By name, as `is_fsdp2_unit` is."""
    return "ShardedGradScaler" in [cls.__name__ for cls in type(scaler).__mro__]


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP, in either version, holds any of the model's weights."""
    return any(
        is_fsdp2_unit(module) or getattr(module, "_is_fsdp_managed_module", False) for module in model.modules()
    ) or any(map(private.is_fsdp1_shard, model.parameters()))


def ranks_sharing(model: nn.Module, seen_inside: DistributedDataParallel | None, scalers_group: Any) -> Any:
    """The process group whose ranks are known to take and skip this model's steps together, or None.

    With any other group, a message of ours could wait for ever on a rank that is doing something else. FSDP1's shards
    are taken to be spread over `scalers_group`, among which the scaler exchanges its flags, or else over all ranks.
    """
    if not is_distributed():
        return None
    wrappers = (module for module in (*model.modules(), seen_inside) if isinstance(module, DistributedDataParallel))
    if (ddp := next(wrappers, None)) is not None:
        return None if private.allows_uneven_inputs(ddp) else ddp.process_group
    meshes = (weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh"))
    mesh = next(meshes, None)
    if mesh is not None and mesh.size() < dist.get_world_size():
        return mesh.get_group() if mesh.ndim == 1 else None
    return (scalers_group or dist.group.WORLD) if is_sharded(model) else None


def gather(message: Message, group: Any, device: torch.device) -> list[Message]:
    """Every rank's message, in rank order."""
    messages = [message] * dist.get_world_size(group)
    # NCCL sends objects through the current device, which a script need not have set.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(messages, message, group)
    return messages


def on_any_rank(flag: Tensor, group: Any) -> Tensor:
    """1 if this flag is set on any rank of the process group, and else 0. A group of None has every rank."""
    dist.all_reduce(found := flag.clone(), group=group)
    return found.clamp(max=1)
