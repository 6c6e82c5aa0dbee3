"""From a map's entries and patterns to one precision for every module."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

from fp16doctor.errors import InputError, suggestion
from fp16doctor.identity import IdentityDict, IdentitySet

Module = TypeVar("Module")

# The longest substring that `matching` indexes. It tells a million layers apart, and more would enlarge the index.
_LONGEST_PIECE = 8


def matches(pattern: str, name: str) -> bool:
    """Whether a module name fits a pattern. `*` is any text within one segment, and `**` any text, dots included."""
    if "*" not in pattern:
        return pattern == name
    # Track the set of possible end positions. A regular expression would backtrack exponentially on a run of stars.
    ends = {0}
    for token in _tokens(pattern):
        if token == "**":
            ends = set(range(min(ends), len(name) + 1))
        elif token == "**.":
            ends |= {at + 1 for at in range(min(ends), len(name)) if name[at] == "."}
        elif token == "*":
            ends = {end for start in ends for end in range(start, (name + ".").index(".", start) + 1)}
        else:
            ends = {start + len(token) for start in ends if name.startswith(token, start)}
        if not ends:
            return False
    return bool(name) and len(name) in ends


def matching(
    entries: Collection[str], named: Sequence[tuple[str, Module]]
) -> Iterator[tuple[str, list[tuple[str, Module]]]]:
    """Each entry with the modules that it matches: exact names first, and then patterns.

    A map may have thousands of each, so a pattern is tried only on the names that have its rarest fixed piece.
    """
    patterns = {entry: _pieces(entry) for entry in sorted(entries) if "*" in entry}
    sizes = {len(piece) for pieces in patterns.values() for piece in pieces}
    by_name, by_piece = defaultdict(list), defaultdict(list)
    for pair in named:
        by_name[pair[0]].append(pair)
        dotted = f".{pair[0]}."
        for piece in {dotted[at : at + size] for size in sizes for at in range(len(dotted))}:
            by_piece[piece].append(pair)
    for name in sorted(entry for entry in entries if "*" not in entry):
        yield name, by_name[name]
    for pattern, pieces in patterns.items():
        candidates = min((by_piece[piece] for piece in pieces), key=len, default=named)
        yield pattern, [pair for pair in candidates if matches(pattern, pair[0])]


def _pieces(pattern: str) -> list[str]:
    """Substrings that any matching name contains, once it has a dot added at each end."""
    parts = [part for segment in pattern.split(".") for part in f".{segment}.".split("*") if part.strip(".")]
    return [part[at : at + _LONGEST_PIECE] for part in parts for at in range(max(len(part) - _LONGEST_PIECE, 0) + 1)]


@functools.lru_cache(maxsize=1024)
def _tokens(pattern: str) -> list[str]:
    """Split a pattern into `*`, `**`, `**.` and pieces of fixed text."""
    tokens = []
    for index, segment in enumerate(segments := pattern.split(".")):
        dot = "." if index < len(segments) - 1 else ""
        if segment == "**":
            tokens.append("**" + dot)
        else:
            tokens += (segment + dot).replace("**", "\0\1\0").replace("*", "\0*\0").replace("\1", "**").split("\0")
    return [token for token in tokens if token]


def lineage(name: str) -> Iterator[str]:
    """The name itself, then each ancestor's, ending with the root's."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def is_within(name: str, ancestor: str) -> bool:
    """Whether `name` is `ancestor` or a module inside it."""
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def resolve(entries: dict[str, str], named: Sequence[tuple[str, Module]]) -> IdentityDict[Module, str]:
    """Give each module the precision of its own entry, or else its nearest listed ancestor's, or else FP16.

    `named` lists a shared module once under each of its names. Raises InputError if an entry matches no module, or if
    two entries conflict.
    """
    listed = _listed(entries, named)
    by_name = {name: entries[listed[module]] for name, module in named if module in listed}
    precision: IdentityDict[Module, str] = IdentityDict()
    for name, module in named:
        inherited = next((by_name[owner] for owner in lineage(name) if owner in by_name), "fp16")
        # A shared module that inherits both precisions takes the safe one.
        if precision.get(module) != "fp32":
            precision[module] = inherited
    return precision


def modules_in_fp32(entries: dict[str, str], named: Sequence[tuple[str, Module]]) -> IdentitySet[Module]:
    """The modules that the entries keep in FP32, by name or by inheritance."""
    return IdentitySet(module for module, precision in resolve(entries, named).items() if precision == "fp32")


def _listed(entries: dict[str, str], named: Sequence[tuple[str, Module]]) -> IdentityDict[Module, str]:
    """For each module that an entry matches, that entry. An exact name wins over a pattern."""
    exact: IdentityDict[Module, str] = IdentityDict()
    patterned: IdentityDict[Module, str] = IdentityDict()
    for entry, hits in matching(entries, named):
        is_pattern = "*" in entry
        if not hits:
            hint = suggestion(entry, dict(named))
            raise InputError(f"The map's entry {entry!r} matches no module of the model.{hint}")
        for name, module in hits:
            if is_pattern and module in exact:
                continue
            rival = (patterned if is_pattern else exact).setdefault(module, entry)
            if entries[rival] != entries[entry]:
                raise InputError(f"The map's entries {rival!r} and {entry!r} give module {name!r} two precisions.")
    return IdentityDict([*patterned.items(), *exact.items()])
