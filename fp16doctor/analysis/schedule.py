"""Whether a learning-rate schedule ran on while the scaler was skipping the first steps."""

from collections.abc import Sequence

from fp16doctor.analysis.thresholds import MISSED_SCHEDULE_SHARE


def missed_schedule(steps: Sequence[tuple[float, bool]], planned: float) -> dict[str, float] | None:
    """The values of a "schedule-missed" signal, if the learning rate moved far before any step was taken.

    `steps` has each step's learning rate and whether the step was taken. `planned` is the rate that a warm-up is
    heading for.
    """
    skipped = next((index for index, (_, was_taken) in enumerate(steps) if was_taken), 0)
    start, first = steps[0][0], steps[skipped][0]
    peak = max(planned, *(rate for rate, _ in steps))
    # Either direction counts: a warm-up that is already over, or a decay that is already spent.
    is_missed = abs(first - start) >= MISSED_SCHEDULE_SHARE * peak > 0
    return {"skipped": skipped, "start": start, "first": first} if is_missed else None
