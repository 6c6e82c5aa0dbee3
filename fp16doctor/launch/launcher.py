"""Reads the variables that torchrun or `accelerate launch` sets, and sets them again for the ranks that we start.

A launcher starts the command once for each rank. Only the first goes on, and it starts the other ranks itself for each
run of the script. So there is one report and one map, and a bare `tune` needs no launcher.
"""

import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping

from fp16doctor.errors import InputError
from fp16doctor.launch.script import Script

# The variables in which `accelerate launch` passes on its options.
_OPTIONS = ("ACCELERATE_", "FSDP_")
_HOST = "127.0.0.1"


def is_a_later_rank() -> bool:
    """Whether a launcher has started this command for any rank but the first."""
    return "WORLD_SIZE" in os.environ and os.environ.get("LOCAL_RANK", "0") not in ("0", "-1")


def settings() -> dict[str, str]:
    """The launcher's variables that say how the script is to be run. Empty if there is no launcher."""
    found = {name: value for name, value in os.environ.items() if name.startswith(_OPTIONS)}
    size = os.environ.get("WORLD_SIZE") if "LOCAL_RANK" in os.environ else None
    if size is not None and size != os.environ.get("LOCAL_WORLD_SIZE", size):
        raise InputError("The ranks of a scan must be on one machine. Start it with --nnodes 1; run takes any number.")
    return found | ({} if size is None else {"WORLD_SIZE": size})


def command(given: Mapping[str, str]) -> str | None:
    """The launcher's command line that gives these settings, to go before `-m fp16doctor`. None if there is none."""
    size, precision = given.get("WORLD_SIZE"), given.get("ACCELERATE_MIXED_PRECISION")
    # `accelerate launch` always sets this variable, so without it the launcher was torchrun.
    if "ACCELERATE_DYNAMO_BACKEND" not in given:
        return size and shlex.join(["torchrun", "--nproc-per-node", size])
    options = ["--num_processes", size or "1", *(["--mixed_precision", precision] if precision else [])]
    return shlex.join(["accelerate", "launch", *options])


def become_first_rank(given: Mapping[str, str]) -> None:
    """Set this process's variables as torchrun would for rank 0, with a free port for the rendezvous."""
    os.environ.update(given)
    if (size := given.get("WORLD_SIZE")) is not None:
        with socket.create_server((_HOST, 0)) as free:
            os.environ.update(MASTER_ADDR=_HOST, MASTER_PORT=str(free.getsockname()[1]))
        os.environ.update(_variables_of(0), LOCAL_WORLD_SIZE=size, ROLE_WORLD_SIZE=size, GROUP_RANK="0")
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="False", TORCHELASTIC_RUN_ID="fp16doctor")


def start_other_ranks(script: Script, given: Mapping[str, str]) -> list[subprocess.Popen[bytes]]:
    words = [sys.executable, "-u", *["-m"] * script.is_module, script.target, *script.arguments]
    ranks = range(1, int(given.get("WORLD_SIZE", 1)))
    return [subprocess.Popen(words, env=os.environ | _variables_of(rank), stdin=subprocess.DEVNULL) for rank in ranks]


def _variables_of(rank: int) -> dict[str, str]:
    return dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
