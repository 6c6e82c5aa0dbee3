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
    "map, then FSDP2": ["fsdp2", "autocast", False],
    "FSDP2, then map": ["fsdp2", "autocast", True],
    "FSDP2 with FP16 parameters": ["fsdp2-fp16", "autocast", False],
    "map, then FSDP1": ["fsdp1", "autocast", False],
    "FSDP1, then map": ["fsdp1", "autocast", True],
    "FSDP1 with FP16 parameters": ["fsdp1-fp16", "autocast", False],
}


@pytest.mark.slow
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
    in_one_group, each_alone = first.pop("sharded scaler")
    assert (in_one_group, each_alone) == ([[1, 0], [1, 0]], [[0, -1], [1, 0]])
    without_catch, with_catch = first.pop("one shard overflows")
    assert without_catch == with_catch
    assert with_catch["skipped_steps"] > 0
    outcomes = {name: (each["promotions"], each["skipped"], each["finite"]) for name, each in first.items()}
    # From inside FSDP1's wrapper the weights cannot be gathered for a replay, so the fault is placed when it recurs.
    on_recurrence = dict.fromkeys(["map, then FSDP1", "FSDP1 with FP16 parameters"], ([[7, "0"]], 2, True))
    assert outcomes == dict.fromkeys(SETUPS, ([[3, "0"]], 1, True)) | on_recurrence
    assert {result["scale"] for result in first.values()} == {64}
