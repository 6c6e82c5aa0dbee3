"""What the whole of `scan`, and of the `tune` after it, costs on a broken model, in CPU time on one thread.

The peer is a process that loads the same model and takes the same 8 steps in FP32.
Usage: python benchmarks/time_to_answer.py [TARGET]
"""

import itertools
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 8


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
    with tempfile.TemporaryDirectory() as folder:
        first, _ = cpu_seconds(folder, *plain, target)
        rows = {
            name: cpu_seconds(folder, "-m", "fp16doctor", name, *words)
            for name, words in (("scan", [target]), ("tune", []))
        }
        peer = (first + cpu_seconds(folder, *plain, target)[0]) / 2
    print(f"FP32  {peer:6.1f} s")
    for name, (seconds, verdict) in rows.items():
        print(f"{name}  {seconds:6.1f} s  {seconds / peer:.1f}×  {verdict}")


if __name__ == "__main__":
    plain_steps(sys.argv[2]) if sys.argv[1:2] == ["--plain"] else main(*sys.argv[1:])
