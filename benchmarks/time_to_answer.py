"""What the whole of `scan`, and of the `tune` after it, costs on a broken model, in CPU time on one thread.

The peer is a process that loads the same model and takes the same 8 steps in FP32. Each command is set against the
mean of the peer just before and after it, since a machine's speed drifts.
Usage: python benchmarks/time_to_answer.py [TARGET]
"""

import itertools
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS, ROUNDS = 8, 5


def plain_steps(target):
    from fp16doctor.workload import sources

    workload = sources.load(sources.Source(target))
    model = workload.build_model().train()
    for batch in itertools.islice(workload.batches(), STEPS):
        model.zero_grad()
        workload.loss(model, batch).backward()


def cpu_seconds(folder, *words):
    """Of a command and all its processes, and the first word that it printed."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stderr)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, "".join(done.stdout.split()[:1])


def main(target="hf:google/flan-t5-small"):
    target = Path(target).resolve() if Path(target).exists() else target
    plain = (Path(__file__).resolve(), "--plain")
    peers, ratios = [cpu_seconds(".", *plain, target)[0]], {"scan": [], "tune": []}
    for _ in range(ROUNDS):
        # A new folder, or `tune` would resume the last round's study.
        with tempfile.TemporaryDirectory() as folder:
            for name, words in (("scan", [target]), ("tune", [])):
                seconds, verdict = cpu_seconds(folder, "-m", "fp16doctor", name, *words)
                peers.append(cpu_seconds(folder, *plain, target)[0])
                ratios[name].append(seconds / statistics.mean(peers[-2:]))
                print(f"{name}  {seconds:5.1f} s  {ratios[name][-1]:.2f}×  {verdict}", flush=True)
    print(f"FP32: median {statistics.median(peers):.1f} s")
    for name, found in ratios.items():
        print(f"{name}: median {statistics.median(found):.2f}× ({min(found):.2f} to {max(found):.2f})")


if __name__ == "__main__":
    plain_steps(sys.argv[2]) if sys.argv[1:2] == ["--plain"] else main(*sys.argv[1:])
