"""The wrappers that training puts around a whole model: DDP, DataParallel and `torch.compile`."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp16doctor.torch_support import private


def is_wrapper(module: nn.Module) -> bool:
    parallel = isinstance(module, (DistributedDataParallel, nn.DataParallel))
    return parallel or private.compiled_original(module) is not None


def down_to_data_parallel(model: nn.Module) -> nn.Module:
    """Strip DDP and compile wrappers, but stop at a DataParallel, whose split of the batch changes the results."""
    while is_wrapper(model) and not isinstance(model, nn.DataParallel):
        model = next(model.children())
    return model


def networks_in(module: nn.Module) -> list[nn.Module]:
    """The unwrapped children that have weights, such as a GAN's two networks. Empty if `module` has its own."""
    children = {id(one): one for one in map(without_wrappers, module.children()) if _has_weights(one)}
    return [] if _has_weights(module, recurse=False) else list(children.values())


def _has_weights(module: nn.Module, recurse: bool = True) -> bool:
    return next(module.parameters(recurse), None) is not None


def without_wrappers(model: nn.Module) -> nn.Module:
    while is_wrapper(model):
        model = next(model.children())
    return model
