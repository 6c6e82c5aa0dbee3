"""Holds back a Python process's changes to files, and lets it see them as if they had been made.

Every Python that a script starts loads this package by its path. So it imports only the standard library, and itself
relatively.
"""

from __future__ import annotations

import importlib
import os
import sys


def install(folder: str, passing: list[str], project: str | None) -> None:
    """Redirect this process's writes for good. The arguments are those of `Overlay`."""
    from . import children, libraries, standard, uploads
    from .changes import Overlay

    files, boot = Overlay(folder, passing, project), os.path.join(folder, "boot")
    sys.dont_write_bytecode = True
    standard.redirect(files)
    libraries.redirect(files)
    children.pass_on(files, boot)
    uploads.switch_off()
    # Ours has been run in place of any `sitecustomize` that this Python has already.
    sys.path[:] = [path for path in sys.path if path != boot]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours
