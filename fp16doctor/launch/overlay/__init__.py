"""A copy-on-write file overlay: a process's changes go to a temporary folder, and it sees them as if they were real.

Every Python that a script starts loads this package by its path. So it imports only the standard library, and itself
relatively.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any


def install(folder: str, *settings: Any) -> None:
    """Redirect this process's file calls for the rest of its life. The arguments are those of `Overlay`."""
    from . import children, libraries, standard, uploads
    from .changes import Overlay

    files = Overlay(folder, *settings)
    sys.dont_write_bytecode = True
    standard.redirect(files)
    libraries.redirect(files)
    children.pass_on(files)
    uploads.switch_off(os.path.join(folder, "tmp", "mlflow.db"))
    # Our `sitecustomize` has shadowed any that this Python already has, so import that one too.
    sys.path[:] = [path for path in sys.path if path != files.boot]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours
