"""A patch to source files: maps its lines back to the original's, prints it as a diff, and writes it safely."""

import contextlib
import difflib
import io
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fp16doctor.errors import InputError
from fp16doctor.records.installed import PACKAGE_FOLDERS, is_installed
from fp16doctor.records.observation import Line

_NO_NEWLINE = b"\n\\ No newline at end of file\n"

# Each file's bytes before and after, by its real path.
Files = Mapping[str, tuple[bytes, bytes]]


@dataclass(frozen=True)
class Patch:
    """The original and the new bytes of each changed file, by real path. Nothing is on disk until `write`."""

    files: dict[str, tuple[bytes, bytes]] = field(default_factory=dict)

    @property
    def sources(self) -> dict[str, bytes]:
        """The new bytes of each changed file."""
        return {file: new for file, (_, new) in self.files.items()}

    def source(self, file: str) -> bytes:
        """A file's bytes under the patch. An unchanged file is read from the disk."""
        return self.files[file][1] if file in self.files else Path(file).read_bytes()

    def with_edit(self, file: str, old: bytes, new: bytes) -> "Patch":
        """This patch plus an edit that turned `old` into `new`.

        The file is not read again, so that `write` notices if the user has saved it since `old` was read.
        """
        original = self.files[file][0] if file in self.files else old
        return Patch(self.files | {file: (original, new)})

    def changes(self, line: Line) -> bool:
        """Whether this line of the patched file is new, apart from its indentation."""
        if line.file not in self.files:
            return False
        old, new = ([text.strip() for text in source.splitlines()] for source in self.files[line.file])
        return new[line.number - 1] not in old

    def old_line(self, line: Line) -> Line:
        """The line of the unpatched file that this one is, or was made from."""
        if line.file not in self.files:
            return line
        old, new = ([text.strip() for text in source.splitlines()] for source in self.files[line.file])
        at = line.number - 1
        for kind, start, end, first, last in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            if first <= at < last:
                if kind == "equal":
                    return Line(line.file, start + at - first + 1)
                alike = {one: difflib.SequenceMatcher(None, old[one], new[at]).ratio() for one in range(start, end)}
                return Line(line.file, max(alike, key=alike.__getitem__, default=start) + 1)
        return line


def lines_added(old: bytes, new: bytes) -> int:
    """The number of `+` lines in a diff of the two, so a changed line counts as one."""
    blocks = difflib.SequenceMatcher(None, _lines(old), _lines(new), autojunk=False).get_matching_blocks()
    return len(_lines(new)) - sum(block.size for block in blocks)


def diff_root(files: Files) -> Path:
    """The folder that a diff of these files applies in: the current one, unless one of the user's lies outside it."""
    return Path(os.path.commonpath([Path.cwd(), *(file for file in files if not is_installed(file))]))


def unified_diff(files: Files) -> bytes:
    """A diff for `git apply`, in the files' own encodings and line ends. A library's paths start at its package."""
    lines: list[bytes] = []
    for file, (old, new) in sorted(files.items()):
        packages = (folder for folder in Path(file).parents if folder.name in PACKAGE_FOLDERS)
        name = os.fsencode(Path(os.path.relpath(file, next(packages, diff_root(files)))).as_posix())
        # Only a tab ends a name that has a space in it.
        name += b"\t" * (b" " in name)
        lines += difflib.diff_bytes(difflib.unified_diff, _lines(old), _lines(new), b"a/" + name, b"b/" + name)
    return b"".join(line if line.endswith(b"\n") else line + _NO_NEWLINE for line in lines)


def write(files: Files) -> None:
    """Write all the files whole, or none. Raises InputError if one is not as it was read, or is read-only."""
    for file, (old, _) in files.items():
        if Path(file).read_bytes() != old:
            raise InputError(f"{file} changed while the patch was being proved. Nothing was written. Scan again.")
        if not os.access(file, os.W_OK) or not os.access(Path(file).parent, os.W_OK):
            raise InputError(f"Cannot write {file}: it or its folder is read-only. Nothing was written.")
    with contextlib.ExitStack() as drafts:
        # The old contents are drafted too, so that going back needs no room on the disk.
        pairs = {file: [_draft(file, one, drafts) for one in contents] for file, contents in files.items()}
        with contextlib.ExitStack() as undo:
            for file, (old_draft, new_draft) in pairs.items():
                new_draft.replace(file)
                undo.callback(old_draft.replace, file)
            undo.pop_all()


def _draft(file: str, content: bytes, drafts: contextlib.ExitStack) -> Path:
    """Write `content` to a temporary file beside `file`, with its mode and owner. Closing `drafts` deletes it."""
    descriptor, name = tempfile.mkstemp(prefix=".fp16doctor-", dir=Path(file).parent)
    drafts.callback(Path(name).unlink, missing_ok=True)
    with os.fdopen(descriptor, "wb") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(descriptor)
    shutil.copymode(file, name)
    with contextlib.suppress(OSError, AttributeError):
        os.chown(name, Path(file).stat().st_uid, Path(file).stat().st_gid)
    return Path(name)


def _lines(source: bytes) -> list[bytes]:
    """Split at line feeds alone, as git does."""
    return io.BytesIO(source).readlines()
