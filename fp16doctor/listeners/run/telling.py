"""Shows what the scaler and catch have done: in a trainer's log, and in a line at the end of the run."""

from typing import Any

from fp16doctor.listeners.run.precision import ScriptPrecision
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.records.profile import Site
from fp16doctor.records.quantities import counted, scale


def add_to_logs(loop: Loop, precision: ScriptPrecision) -> None:
    """Give each row that Trainer or Lightning logs three more numbers."""

    def on_row(call: events.LogRow) -> Any:
        row, stats = call.argument(1, "logs", "metrics"), precision.stats()
        if not row or not precision.scaler.is_enabled():
            return call.proceed()
        ours = {f"fp16/{name}": stats[name] for name in ("scale", "skipped_steps", "promotions")}
        row.update(ours)
        try:
            return call.proceed()
        finally:
            # Trainer returns this same dict from `evaluate` and `train`.
            for name in ours:
                row.pop(name, None)

    loop.on(events.LogRow, on_row)


def summary(precision: ScriptPrecision) -> str | None:
    """The closing line of a run, or None if no scaler has taken a step."""
    if not (steps := sum(one.steps for one in precision.scalers)):
        return None
    skipped = sum(one.skipped_steps for one in precision.scalers)
    last = scale(precision.scaler.get_scale())
    line = f"fp16doctor: {counted(steps, 'step')}, {skipped:,} skipped. The loss scale ended at {last}."
    if not precision.catches:
        return line
    moved = ", ".join(f"{Site(module=one.module)} at step {one.step:,}" for one in precision.promotions)
    return f"{line} Catch moved {f'to FP32: {moved}' if moved else 'nothing to FP32'}."
