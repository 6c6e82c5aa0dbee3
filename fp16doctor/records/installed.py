"""Tells the files of installed libraries from the user's own."""

import sysconfig
from pathlib import Path

PACKAGE_FOLDERS = ("site-packages", "dist-packages")


def is_installed(file: str) -> bool:
    """Whether the file belongs to an installed library or to Python. One installed with `pip -e` is the user's."""
    return Path(file).is_relative_to(sysconfig.get_path("stdlib")) or not set(PACKAGE_FOLDERS).isdisjoint(
        Path(file).parts
    )
