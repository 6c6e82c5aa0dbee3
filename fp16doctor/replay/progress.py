"""The callback through which a long job reports its progress."""

from collections.abc import Callable

# What is being done, how much of it is done, and of how much.
OnProgress = Callable[[str, int, int | None], None]


def quietly(stage: str, done: int, total: int | None) -> None:
    """Report nothing. This is the default OnProgress."""
