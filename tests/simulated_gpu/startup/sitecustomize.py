"""Installs the simulated cards when torch is imported. `Cards` puts this file on the path, so Python runs it first.

It waits for the import because a command's own process never imports torch, and a worker must first protect its files.
"""

import contextlib
import ctypes
import importlib.machinery
import os
import runpy
import sys
from pathlib import Path

_PATCHES = Path(__file__).parents[1] / "torch_patches.py"


@contextlib.contextmanager
def installing_cards():
    """Torch asks only once whether there is a CUDA backend, so ours is loaded first."""
    backend = ctypes.CDLL(os.environ["SIMULATED_GPU_BACKEND"], ctypes.RTLD_GLOBAL)
    yield
    runpy.run_path(str(_PATCHES))["install"](backend)


@contextlib.contextmanager
def hiding_cards():
    """A bitsandbytes that sees no GPU as it is imported keeps its plain PyTorch kernels, which run on any device."""
    import torch

    is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    try:
        yield
    finally:
        torch.cuda.is_available = is_available


class AroundImport:
    """An import hook that runs a package's `__init__` inside a context."""

    def __init__(self, package, context):
        self._package, self._context = package, context

    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._package else None
        if spec is not None:
            spec.loader.exec_module = self._context()(spec.loader.exec_module)
        return spec


sys.meta_path[:0] = [AroundImport("torch", installing_cards), AroundImport("bitsandbytes", hiding_cards)]
