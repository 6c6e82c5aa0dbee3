"""Drawn sequences of file operations give a script what plain Python gives it, and change nothing."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch import protected

PROGRAM = Path(__file__).with_name("operations.py")
SEQUENCES, LENGTH = 100, 40
NAMES = ["a", "b", "d", "e", "link", "new"]


def make_tree(folder):
    for name in ("d/d/e", "d/e", "e"):
        (folder / name).mkdir(parents=True)
    for name in ("a", "b", "d/a", "d/d/a", "d/d/b", "d/e/a"):
        (folder / name).write_text(f"three days of {name}")
    (folder / "link").symlink_to("d/d")
    (folder / "d/link").symlink_to("a")


def drawn(draw):
    def path():
        parents = draw.choices(["d", "d", "d", "e", "link", "new"], k=draw.choice([0, 0, 0, 1, 1, 2]))
        return draw.choice(["", "", "", "./", "d/../"]) + "/".join([*parents, draw.choice(NAMES)])

    text, flag = str(draw.randrange(1000)), draw.random() < 0.5
    of_one_path = "read truncate touch chmod utime remove mkdir makedirs rmdir rmtree listdir glob realpath readlink"
    return draw.choice(
        [
            *([name, path()] for name in (*of_one_path.split(), "through_the_temporary_folder")),
            *([name, path(), path()] for name in ("rename", "rename", "rename", "copy", "link")),
            *(["write", path(), mode, text] for mode in "wax"),
            *([name, path(), draw.choice(NAMES), text] for name in ("in_folder", "visit")),
            ["symlink", draw.choice(NAMES), path()],
            ["patch", path(), text],
            ["status", path(), flag],
            ["replace_whole", path(), text, flag],
        ]
    )


def first_difference(operations, got, wanted):
    for index, pair in enumerate(zip(got["results"], wanted["results"], strict=True)):
        if pair[0] != pair[1]:
            return [*zip(operations[:index], wanted["results"], strict=False)], operations[index], pair
    return None if got["tree"] == wanted["tree"] else (operations, got["tree"], wanted["tree"])


@pytest.mark.parametrize(("seed", "landlock"), [(0, False), (1, True)])
def test_the_script_sees_what_it_would_under_plain_python_and_the_tree_is_unchanged(seed, landlock):
    draw = random.Random(seed)
    sequences = [[drawn(draw) for _ in range(LENGTH)] for _ in range(SEQUENCES)]
    work = {}
    for side in ("plain", "protected"):
        work[side] = {str(Path(side, str(index)).absolute()): one for index, one in enumerate(sequences)}
        for folder in work[side]:
            make_tree(Path(folder))
    before = protected.snapshot("protected")

    plain = subprocess.run([sys.executable, PROGRAM], input=json.dumps(work["plain"]), capture_output=True, text=True)
    ours = protected.python(PROGRAM, input=json.dumps(work["protected"]), landlock=landlock)

    assert protected.snapshot("protected") == before
    wanted = json.loads(plain.stdout)
    for case in zip(sequences, json.loads(ours.stdout), wanted, strict=True):
        assert first_difference(*case) is None
    # The sequences must really change their trees, each in its own way.
    assert len({json.dumps(one["tree"], sort_keys=True) for one in wanted}) > 0.9 * SEQUENCES
