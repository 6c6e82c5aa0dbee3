import json
import os
import subprocess
import sys

import pytest

from tests.zoo import ROOT

SETUPS = {
    "map, then DDP": ["ddp", "autocast", False],
    "DDP, then map": ["ddp", "autocast", True],
    "DDP with master weights": ["ddp", "master", False],
    "DDP, memory-efficient": ["ddp", "memory-efficient", False],
    "map, then FSDP2": ["fsdp", "autocast", False],
    "FSDP2, then map": ["fsdp", "autocast", True],
}


def test_both_ranks_switch_on_the_same_step_though_only_one_saw_the_fault(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    command = [*launch, ROOT / "tests/runtime/two_ranks.py", json.dumps(SETUPS)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240, check=False)
    if result.returncode:
        pytest.fail(result.stderr[-4000:])
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first == second
    outcomes = {name: (each["promotions"], each["skipped"], each["finite"]) for name, each in first.items()}
    assert outcomes == dict.fromkeys(SETUPS, ([[3, "0"]], 1, True))
