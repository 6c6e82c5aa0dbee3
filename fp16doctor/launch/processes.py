"""Ends the processes that a script has started."""

import contextlib
import os
import sys
import time
from typing import NoReturn

import psutil

# Time to release shared memory, as multiprocessing's resource tracker does once the others are gone.
_GRACE_SECONDS = 1.0


def marked_with(folder: str) -> list[psutil.Process]:
    """Find the processes that have `folder` on their PYTHONPATH. This finds a script's orphaned children too."""
    everyone = psutil.process_iter(["environ"])
    return [one for one in everyone if folder in (one.info["environ"] or {}).get("PYTHONPATH", "")]


def end(processes: list[psutil.Process]) -> None:
    """Ask each process to end, and kill those that do not."""
    for signal in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                signal(process)
        deadline = time.monotonic() + _GRACE_SECONDS
        while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
            time.sleep(0.01)


def exit_now(status: int) -> NoReturn:
    """End this process and its children, without running the script's `finally` blocks or exit handlers."""
    sys.stdout.flush()
    sys.stderr.flush()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.terminate()
    os._exit(status)


def is_running(pid: int) -> bool:
    try:
        return _is_alive(psutil.Process(pid))
    except psutil.Error:
        return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
