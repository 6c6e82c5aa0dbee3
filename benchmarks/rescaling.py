"""Three cures for flan-t5: the list that Transformers keeps in FP32, our FP32 entries, and our factors.

Each map is then scanned on the same batches. Times are estimates from a T4's rated speeds, and not measurements.
"""

import sys
from pathlib import Path

from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.replay.opening import open_runner
from fp16doctor.replay.progress import quietly
from fp16doctor.replay.reference import Reference
from fp16doctor.replay.step_runner import Settings
from fp16doctor.scanning.scan import profile
from fp16doctor.tuning.evaluator import TrialEvaluator
from fp16doctor.tuning.factors import Costs
from fp16doctor.tuning.tuner import Options, tune
from fp16doctor.workload import model_file

SETTINGS = Settings(steps=2, device="cpu")


def transformers_list(workload):
    """Its map, FP32 share and estimated time."""
    with open_runner(workload, SETTINGS, "autocast") as runner:
        evaluator = TrialEvaluator(Reference(runner), "autocast", 1, 4.0, quietly)
        kept = runner.model._keep_in_fp32_modules
        names = frozenset(name for name, _ in runner.model.named_modules() if name.rpartition(".")[2] in kept)
        time = Costs(evaluator, names).relative_time(names, [])
        return PrecisionMap(modules=dict.fromkeys(names, "fp32")), evaluator.space.flop_share(names), time


if __name__ == "__main__":
    print("| model | cure | trials | FLOPs in FP32 | gradient error | estimated time |\n|---|---|---|---|---|---|")
    for size in sys.argv[1:] or ("small", "base"):
        source = model_file.execute(Path(__file__).parents[1] / "tests" / "real" / "flan_t5.py")
        source.NAME = f"google/flan-t5-{size}"
        workload = model_file.describe(source, source.NAME)
        rows = {"Transformers' list": ("", *transformers_list(workload))}
        for cure, rescale in (("FP32 entries", False), ("factors", True)):
            found = tune(workload, SETTINGS, Options(rescale=rescale))
            time = found.estimated_time.with_factors if rescale else found.estimated_time.fp32_entries
            rows[cure] = (found.trials, found.map, found.fp32_flop_share, time)
        for cure, (trials, precision_map, share, time) in rows.items():
            error = profile(workload, SETTINGS, precision_map, "autocast").gradient_error
            print(f"| flan-t5-{size} | {cure} | {trials} | {share:.1%} | {error:.2%} | {time:.2f}× |", flush=True)
