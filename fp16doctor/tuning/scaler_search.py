"""Tunes the scaler by replaying measured gradient ranges through its real logic. No model is run."""

import math
import random

import optuna

from fp16doctor.records.scaling import LARGEST_SCALE, ScalerSettings, ScaleState, ScaleWindow

_TRIALS = 60
_STEPS = 4000
# A few batches show no drift and no rare outlier, and a long run has both. Settings must do well when gradients
# stay as they are, and when they shrink or grow by this many octaves over the replay.
_DRIFTS = (0.0, 8.0, -4.0)
_JITTER_OCTAVES = 0.5
_OUTLIER_RATE, _OUTLIER_OCTAVES = 0.002, 4.0
# How far past the measured window the scale may follow such a drift.
_SLACK_OCTAVES = (4, 10)

# For each step, the largest scale that does not overflow and the smallest that loses nothing.
Replay = list[tuple[float, float]]


def tune_scaler(window: ScaleWindow, ceilings: list[float], seed: int) -> ScalerSettings:
    """The settings that waste least over simulated training runs.

    `ceilings` has, for each measured batch, the largest loss scale that does not overflow.
    """
    replays = [_replay(window, ceilings, drift, random.Random(seed)) for drift in _DRIFTS]
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    for _ in range(_TRIALS):
        trial = study.ask()
        settings = _suggest(trial, window)
        study.tell(trial, sum(waste(settings, replay) for replay in replays) / len(replays))
    return _suggest(optuna.trial.FixedTrial(study.best_params), window)


def waste(settings: ScalerSettings, replay: Replay) -> float:
    """The cost of these settings over a simulated run: the share of steps skipped, plus the share of gradient lost."""
    state, wasted = ScaleState(settings.init_scale), 0.0
    for ceiling, lowest in replay:
        overflowed = state.scale > ceiling
        # At `lowest` the error is a tenth, and it doubles with each halving of the scale.
        wasted += 1.0 if overflowed else min(0.1 * lowest / state.scale, 1.0) ** 2
        state = settings.advance(state, overflowed)
    return wasted / len(replay)


def _suggest(trial: optuna.Trial | optuna.trial.FixedTrial, window: ScaleWindow) -> ScalerSettings:
    """Sample scaler settings. Factors and scales are powers of two, which scale exactly, within safe bounds."""
    lowest, start, highest = (int(math.log2(scale)) for scale in (window.min, window.suggested, window.max))
    top_floor = min(start - 4, highest - 8)
    return ScalerSettings(
        init_scale=window.suggested,
        growth_factor=2.0 ** trial.suggest_int("growth_factor", 1, 2),
        backoff_factor=2.0 ** trial.suggest_int("backoff_factor", -2, -1),
        growth_interval=trial.suggest_int("growth_interval", 200, 2000, step=100),
        hysteresis=trial.suggest_int("hysteresis", 1, 3),
        min_scale=2.0 ** trial.suggest_int("min_scale", min(lowest, top_floor), top_floor),
        max_scale=min(
            2.0 ** (min(highest, start + 8) + trial.suggest_int("max_scale", *_SLACK_OCTAVES)), LARGEST_SCALE
        ),
    )


def _replay(window: ScaleWindow, ceilings: list[float], drift: float, draws: random.Random) -> Replay:
    """Simulate a run from the measured ceilings, with jitter, rare outliers and `drift` octaves of steady change."""
    replay = []
    for step in range(_STEPS):
        shift = drift * step / _STEPS + draws.gauss(0.0, _JITTER_OCTAVES)
        outlier = _OUTLIER_OCTAVES if draws.random() < _OUTLIER_RATE else 0.0
        replay.append((draws.choice(ceilings) * 2.0 ** (shift - outlier), window.min * 2.0**shift))
    return replay
