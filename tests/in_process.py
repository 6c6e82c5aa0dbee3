"""Runs a command without a worker process. Where that would end, an exception unwinds the script instead."""

import contextlib
import linecache
import pickle
import sys
import types
from pathlib import Path

import torch
from typer.testing import CliRunner

from fp16doctor import credentials
from fp16doctor.cli import app, run
from fp16doctor.launch import processes, supervisor, worker


class Ended(BaseException):
    pass


class Link:
    def __init__(self, services):
        self.service, self.result, self.error = services.__getitem__, None, None

    def finish(self, work):
        # The script may raise as it unwinds from a loop that is closed.
        if self.result is not None or self.error is not None:
            raise Ended
        try:
            self.result = pickle.loads(pickle.dumps(work()))
        except Ended:
            raise
        except BaseException as error:
            self.error = worker.portable(error)
        raise Ended


@contextlib.contextmanager
def standing_in(sources):
    """With no overlay here, a test's own files are really changed for a while."""
    before = {Path(file): Path(file).read_bytes() for file in sources}
    assert all(path.is_relative_to(Path.cwd()) for path in before)
    try:
        for file, content in sources.items():
            Path(file).write_bytes(content)
        linecache.clearcache()
        yield
    finally:
        for path, content in before.items():
            path.write_bytes(content)


def launch(job, arguments, allowed, services, sources=None):
    link = Link(services | {"files": types.SimpleNamespace(prune=lambda since: [])})
    with standing_in(sources or {}), as_it_was(), contextlib.redirect_stdout(sys.stderr), contextlib.suppress(Ended):
        link.finish(lambda: pickle.loads(pickle.dumps(job))(link))
    if link.error is not None:
        raise link.error
    return link.result, []


@contextlib.contextmanager
def as_it_was():
    """Undo what a script does to its process."""
    before = sys.modules["__main__"], sys.argv, sys.path[:]
    autocast = [(one, torch.is_autocast_enabled(one), torch.get_autocast_dtype(one)) for one in ("cpu", "cuda")]
    try:
        with contextlib.chdir(Path.cwd()), torch.autograd.set_detect_anomaly(False):
            yield
    finally:
        sys.modules["__main__"], sys.argv, sys.path[:] = before
        # Autocast blocks that were closed for a stopped script have been left once more.
        while torch.autocast_increment_nesting() < 1:
            pass
        torch.autocast_decrement_nesting()
        for device, is_enabled, dtype in autocast:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)


def invoke(monkeypatch, *arguments):
    with monkeypatch.context() as patch, as_it_was(), contextlib.ExitStack() as at_exit:
        patch.setattr(supervisor, "launch", launch)
        patch.setattr(worker, "silence", lambda: None)
        patch.setattr(processes, "exit_now", sys.exit)
        patch.setattr(credentials, "_known", {})
        patch.setattr(run, "atexit", types.SimpleNamespace(register=at_exit.callback))
        return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "80"}, catch_exceptions=False)
