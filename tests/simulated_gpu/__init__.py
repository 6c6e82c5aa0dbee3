"""Runs a program on simulated GPUs: devices of type `cuda` that live in host memory, for a CPU build of torch.

It shows that a GPU branch of the code works. It shows nothing about a GPU's numerics or speed.

| as on a GPU | not as on a GPU |
|---|---|
| errors for tensors on different devices | the kernels, which are the CPU's |
| torch's own CUDA autocast, and autograd's device threads | cuDNN, fused attention and fused recurrent cells |
| a random generator for each device | NCCL and Triton; streams, as every op finishes at once |
| DataParallel and `device_map` | bitsandbytes' CUDA library; it keeps its plain PyTorch kernels |
| running out of memory | memory readings, which count tensors alone |

`backend.cpp` gives torch's C++ core the devices, and `torch_patches.py` does the same for `torch.cuda`. Both must be in
place as torch is imported, so they are for a new process, where `startup/sitecustomize.py` installs them. Tests get a
`Cards` from the `cards` fixture.
"""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import torch

_FOLDER = Path(__file__).parent
_CHECKOUT = _FOLDER.parents[1]
_TIMEOUT = 900


class Cards:
    """Starts processes that see `count` simulated cards, as do their children. `memory` is in bytes, a card."""

    def __init__(self, count=1, memory=15 * 2**30):
        self.count = count
        paths = [str(_FOLDER / "startup"), str(_CHECKOUT), os.environ.get("PYTHONPATH")]
        self.variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "SIMULATED_GPU_BACKEND": str(compiled_backend()),
            "SIMULATED_GPU_COUNT": str(count),
            "SIMULATED_GPU_MEMORY": str(memory),
            "OMP_NUM_THREADS": "1",
        }

    def python(self, *arguments, **options):
        """Run Python with these arguments. Gives the CompletedProcess, with its output as text."""
        words = [sys.executable, *map(str, arguments)]
        environment = os.environ | options.pop("env", {}) | self.variables
        return subprocess.run(
            words, env=environment, capture_output=True, text=True, timeout=_TIMEOUT, check=False, **options
        )

    def command(self, *arguments, **options):
        """Run `fp16doctor` with these arguments."""
        return self.python("-m", "fp16doctor", *arguments, **options)

    def snippet(self, code, **options):
        """Run this code, which must not raise. Gives what it printed."""
        done = self.python("-c", textwrap.dedent(code), **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def why_unavailable():
    """The reason that cards cannot be simulated here, or None."""
    if torch.backends.cuda.is_built():
        return "simulated cards need a CPU build of torch, and this is a CUDA build"
    if sys.platform != "linux":
        return "simulated cards need Linux"
    if _compiler() is None:
        return "simulated cards need a C++ compiler"
    return None


@functools.cache
def compiled_backend():
    """The shared library. Compiling takes a while, so it is kept until its source or torch changes."""
    import fcntl

    source, home = _FOLDER / "backend.cpp", Path(torch.__file__).resolve().parent
    key = hashlib.sha256(source.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()[:16]
    cache = Path(tempfile.gettempdir(), f"fp16doctor-simulated-gpu-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    library = cache / f"{key}.so"
    with (cache / "lock").open("w") as lock:
        # One test process compiles, and the others wait for it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unfinished = library.with_suffix(".part")
            flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include"]
            links = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run([_compiler(), *flags, source, *links, "-o", unfinished], check=True)
            unfinished.replace(library)
    return library


def _compiler():
    return shutil.which(os.environ.get("CXX", "c++"))
