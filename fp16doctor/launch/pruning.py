"""Keeps the checkpoints that a long run writes, and that are only held back, from filling the disk."""

import contextlib
import os
import re
import stat
from collections import defaultdict

from fp16doctor.launch.overlay.view import View

# Below this total nothing is pruned, so a script that reads an old checkpoint back usually can.
_MOST_BYTES = 2**27
# A smaller file is a log, a config or one sample of a cache.
_LEAST_BYTES = 2**18
# A script may read back the checkpoint before the one that it is writing.
_KEPT_OF_A_SERIES = 2


def prune(view: View, since: float) -> list[str]:
    """Empty all but the latest of each numbered series of large files that were written after the time `since`.

    They are truncated and not deleted, since the script may remove them itself. Returns their paths as it sees them.
    """
    series = defaultdict[str, list[tuple[float, int, str]]](list)
    for folder, _, names in os.walk(view.root):
        for path in (os.path.join(folder, name) for name in names):  # noqa: PTH118
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode) and status.st_size >= _LEAST_BYTES and status.st_mtime > since:
                    series[re.sub(r"-?\d[\d.e+-]*", "0", path)].append((status.st_mtime, status.st_size, path))
    excess = sum(size for files in series.values() for _, size, _ in files) - _MOST_BYTES
    emptied = []
    for _, size, path in sorted(file for files in series.values() for file in sorted(files)[:-_KEPT_OF_A_SERIES]):
        # A file with other hard links may be the script's `best.pt` too.
        with contextlib.suppress(OSError):
            if excess > 0 and os.lstat(path).st_nlink == 1:
                os.truncate(path, 0)
                emptied.append(view.seen_as(path))
                excess -= size
    return emptied
