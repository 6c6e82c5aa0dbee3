"""Reads a text file piece by piece, in whichever encoding it was saved."""

from collections.abc import Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from fp16doctor.errors import InputError

# A line is held in memory whole. The longest books have a few million characters.
LONGEST_LINE = 50_000_000
_SAMPLE_BYTES = 2**18


def encoding_of(path: Path) -> str:
    """The encoding that the file's byte-order mark names, or UTF-8 if its start is valid as that, or the likeliest."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    # A sample that ended in the middle of a character would be valid in no encoding.
    if len(sample) == _SAMPLE_BYTES:
        sample = sample[: next((end for end in range(len(sample), 0, -2) if sample[end - 1] < 0x80), 0)]
    return UnicodeDammit(sample, user_encodings=["utf-8"]).original_encoding or "utf-8"


def lines(path: Path) -> Iterator[str]:
    """Each line, with its end."""
    for number, line in enumerate(pieces(path, LONGEST_LINE), start=1):
        if len(line) >= LONGEST_LINE:
            raise InputError(f"{path}:{number} is longer than the limit of {LONGEST_LINE:,} characters.")
        yield line


def pieces(path: Path, size: int) -> Iterator[str]:
    """Each line, in pieces of at most `size` characters."""
    encoding = encoding_of(path)
    try:
        with path.open(encoding=encoding) as file:
            while piece := file.readline(size):
                if "\0" in piece:
                    raise InputError(f"{path} holds a null character, so it is not text. If it is packed, unpack it.")
                yield piece.removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise InputError(
            f"{path} starts as {encoding} text, and goes on as something else. Save it as UTF-8."
        ) from None
