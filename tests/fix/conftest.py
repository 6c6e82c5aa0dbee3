import textwrap
from pathlib import Path

import pytest

HEADER = """\
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
"""


@pytest.fixture
def fixed(cli):
    """Scans a program, runs `fix --apply`, and gives that result with the lines that were added."""

    def run(source, *options, header=HEADER):
        before = header + textwrap.dedent(source)
        Path("program.py").write_text(before)
        cli("scan", "program.py", "--steps", 2, *options)
        result = cli("fix", "--apply")
        old = {line.strip() for line in before.splitlines()}
        result.added = [line.strip() for line in Path("program.py").read_text().splitlines() if line.strip() not in old]
        result.said = " ".join(result.stdout.split())
        return result

    return run
