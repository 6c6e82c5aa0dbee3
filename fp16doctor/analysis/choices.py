"""Decides whether a discrete choice that rounding has changed, such as a top-k, is harmless or worse than FP32's."""

from fp16doctor.analysis import thresholds
from fp16doctor.analysis.errors_from_fp32 import GradientErrors
from fp16doctor.records.facts import ChangedChoice


def is_doubtful(choice: ChangedChoice) -> bool:
    """Whether FP16's own choice may be a worse one. If so, `changes_the_step` decides."""
    if choice.is_opaque or not choice.changed:
        return False
    many = choice.changed >= thresholds.MANY_CHANGED_SHARE * choice.total
    if not choice.rows:
        return many and choice.changed > thresholds.FEW_VALUES
    # A detector takes a few of thousands of anchors that start out alike, and any of them will do. A router sends
    # many tokens to a few experts, and which one matters.
    routes = choice.rows >= thresholds.FEW_VALUES and choice.total >= choice.candidates
    return choice.score_error > thresholds.SCORE_TOLERANCE or (many and routes)


def is_mostly_ties(choice: ChangedChoice) -> bool:
    """Whether the choice changed mostly because FP16 rounds different scores to one value, so the first index wins."""
    return choice.score_error <= thresholds.SCORE_TOLERANCE and 2 * choice.tied > choice.changed


def changes_the_step(outputs: GradientErrors, loss: float, replayed_loss: float) -> bool:
    """Whether FP16's own choices change the loss or some module's output by more than the tolerance.

    `outputs` and the two losses compare a run that made its own choices with one that replayed FP32's.
    """
    same_loss = abs(loss - replayed_loss) <= thresholds.SAME_LOSS * abs(replayed_loss)
    return not same_loss or outputs.worst_output_error() > thresholds.TOLERANCE
