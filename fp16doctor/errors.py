"""The exceptions that users meet, and helpers that tell the user's errors from ours."""

import contextlib
import difflib
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fp16doctor.credentials import conceal

OUT_OF_MEMORY = (
    "Out of memory. The FP32 run needs about twice the activations of an FP16 step. Lower the batch size "
    "(--batch-size) or the sequence length (--max-length), switch gradient checkpointing on, load frozen "
    "weights in 16 or 4 bits (--load-dtype, --load-in-4bit), or pass --device cpu."
)
_NOT_THE_USERS = (f"{Path(__file__).parent}{os.sep}", "<frozen", contextlib.__file__)


class InputError(ValueError):
    """A file, map or option that cannot be used. The message says why."""


class UserCodeError(InputError):
    """The user's own code raised; `__cause__` holds its exception."""


class CaptureError(InputError):
    """A script's step cannot be run again as the script ran it. The message says what is missing."""


class InternalError(RuntimeError):
    """The user's step runs by itself, and raised only because of how we watch it."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"The step runs by itself, but not while fp16doctor records it: {error!r}")


class TrainingFault(RuntimeError):
    """`catch` stopped the run. The message names the place."""


def is_out_of_memory(error: BaseException) -> bool:
    # Torch's CPU allocator raises a plain RuntimeError.
    named = type(error).__name__ == "OutOfMemoryError"
    return named or isinstance(error, MemoryError) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def user_code(what: str) -> Iterator[None]:
    """Re-raise an exception of the user's code as UserCodeError, so that it is shown with the user's frames.

    `what` names that code in the message. Our own errors and out-of-memory errors pass unchanged.
    """
    try:
        yield
    except (InputError, InternalError):
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        raise UserCodeError(f"{what} raised {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def errors_to(handler: Callable[[Exception], None] | None) -> Iterator[None]:
    """Pass any exception in the block to `handler`, or with no handler, let it propagate.

    It guards measurements inside a user's run, which an error of ours must not end.
    """
    try:
        yield
    except Exception as error:
        if handler is None:
            raise
        handler(error)


def reraise_if_not_numerical(error: Exception) -> None:
    """Re-raise an error that says nothing about the step's numerics: bad input, a bug of ours, or out of memory.

    For callers that treat any other exception as the step's result.
    """
    if isinstance(error, (InputError, InternalError)) or is_out_of_memory(error):
        raise error


def users_traceback(error: BaseException) -> str:
    """An exception as Python prints it, with its causes, but without our own frames or any secret."""
    part: traceback.TracebackException | None
    whole = part = traceback.TracebackException.from_exception(error)
    while part is not None:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_NOT_THE_USERS)]
        part = part.__cause__ or part.__context__
    return conceal("".join(whole.format()).rstrip())


def suggestion(name: str, known: Iterable[str]) -> str:
    """A " Did you mean ...?" sentence with the closest known name, or "" if none is close."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
