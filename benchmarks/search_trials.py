"""Three faults planted in 200 blocks, with the scan's evidence withheld: our sampler beside Optuna's own.

All three run real trials on the same model. The stock samplers get one switch a block, and 100 trials.
"""

import optuna
import torch
from torch import nn

from fp16doctor.replay.opening import open_runner
from fp16doctor.replay.progress import quietly
from fp16doctor.replay.reference import Reference
from fp16doctor.replay.step_runner import Settings
from fp16doctor.tuning.evaluator import TrialEvaluator
from fp16doctor.tuning.plan import Candidate
from fp16doctor.tuning.tuner import Options, tune
from fp16doctor.workload.workload import Workload

BLOCKS, PLANTED, STOCK_TRIALS = 200, (17, 101, 168), 100
SETTINGS = Settings(steps=2, device="cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return x + 0.05 * self.down(self.norm(self.up(x)))


def build_model():
    model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    with torch.no_grad():
        for index in PLANTED:
            model[index].up.weight *= 1e5
    return model


def batches():
    while True:
        yield torch.randn(32, 16)


WORKLOAD = Workload("200 blocks", build_model, batches, lambda model, x: (model(x) - x.sin()).square().mean())


def ours():
    result = tune(WORKLOAD, SETTINGS, Options(use_evidence=False))
    return result.trials, sorted(name for name, precision in result.map.modules.items() if precision == "fp32")


def stock(sampler):
    """The fewest blocks in any trial that passed."""
    with open_runner(WORKLOAD, SETTINGS) as runner:
        evaluator = TrialEvaluator(Reference(runner), "autocast", SETTINGS.steps, 4.0, quietly)

        def objective(trial):
            blocks = [index for index in range(BLOCKS) if trial.suggest_categorical(str(index), [False, True])]
            switches = frozenset(f"{index}.up" for index in blocks)
            trial.set_constraint("fails", float(not evaluator(Candidate(switches, 0, "check")).passed))
            return len(blocks)

        study = optuna.create_study(sampler=sampler)
        study.optimize(objective, STOCK_TRIALS)
    return int(study.best_value)


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    trials, found = ours()
    print(f"ours    {trials:3} trials, {len(found):3} in FP32: {found}")
    for name, sampler in (("TPE", optuna.samplers.TPESampler(seed=0)), ("random", optuna.samplers.RandomSampler(0))):
        print(f"{name:7} {STOCK_TRIALS} trials, {stock(sampler):3} in FP32")
