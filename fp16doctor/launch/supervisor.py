"""Runs a job in a protected worker process, answers its calls, and then removes its processes and files."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import psutil

from fp16doctor.launch import processes, signals
from fp16doctor.launch.protection import Protection, remove_folder
from fp16doctor.launch.worker import Link, main

Result = TypeVar("Result")

_STDERR = 2
_POLL_SECONDS = 0.1


def launch(
    job: Callable[[Link], Result],
    arguments: Sequence[str],
    allowed: Sequence[str],
    services: Mapping[str, Any],
    sources: Mapping[str, bytes] | None = None,
) -> tuple[Result, list[str]]:
    """Run `job` in a worker, and return its result and the paths that were held back. Its exception is raised here.

    Args:
        job: A picklable function, which is called with the worker's Link to this process.
        arguments: The script's arguments. Any secret among them is kept out of what comes back.
        allowed: Paths that the job may really write to.
        services: Objects that the job may call, by name. "files" is its Protection.
        sources: For a trial of a patch: what the job sees in place of these files. It then has no terminal.
    """
    undo = contextlib.ExitStack()
    try:
        protection = Protection(allowed)
        undo.enter_context(_janitor(protection.folder))
        undo.callback(protection.remove)
        protection.prepare()
        for file, content in (sources or {}).items():
            protection.stand_in(file, content)
        pipe, worker = _start(protection.environment(), has_terminal=sources is None)
        undo.callback(pipe.close)
        with contextlib.ExitStack() as running:
            running.callback(_end, worker, protection)
            pipe.send((job, arguments, protection.writable))
            result: Result = _serve(pipe, worker, {**services, "files": protection})
        return result, protection.held_back()
    finally:
        with signals.ignored():
            undo.close()


def _python_calling(function: Callable[[Any], Any], argument: object) -> list[str]:
    """A command line that calls `function(argument)` in a new Python with this one's `sys.path`."""
    call = f"from {function.__module__} import {function.__name__} as main; main({argument!a})"
    return [sys.executable, "-u", "-c", f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; {call}"]


@contextlib.contextmanager
def _janitor(folder: str) -> Iterator[None]:
    """Keep a small process waiting, which ends the worker and deletes `folder` if this one is killed outright."""
    command = _python_calling(_clean_up_once_alone, folder)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as janitor:
        yield
        janitor.kill()


def _clean_up_once_alone(folder: str) -> None:
    """The janitor's main function. Its stdin reaches end-of-file when the command's process dies."""
    sys.stdin.read()
    processes.end(processes.marked_with(folder))
    remove_folder(folder)


def _start(environment: dict[str, str], has_terminal: bool) -> tuple[Any, subprocess.Popen[bytes]]:
    """Start the worker, and return our end of its pipe and its process.

    With `has_terminal` it shares our stdin, so that a script's prompts work, and its stdout goes to our stderr.
    """
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        getattr(os, "set_handle_inheritable", os.set_inheritable)(theirs.fileno(), True)
        command = _python_calling(main, theirs.fileno())
        stream, output = (None, _STDERR) if has_terminal else (subprocess.DEVNULL, subprocess.DEVNULL)
        return ours, subprocess.Popen(
            command, env=environment, stdin=stream, stdout=output, stderr=stream, close_fds=False
        )


def _serve(pipe: Any, worker: subprocess.Popen[bytes], services: Mapping[str, Any]) -> Any:
    """Answer the worker's calls to `services` until it sends its result or its exception."""
    while True:
        kind, content = _next_message(pipe, worker)
        if kind == "result":
            return content
        if kind == "error":
            raise content
        service, method, args, kwargs = content
        reply: tuple[Any, Exception | None]
        try:
            reply = (getattr(services[service], method)(*args, **kwargs), None)
        except Exception as error:
            reply = (None, error)
        pipe.send(reply)


def _next_message(pipe: Any, worker: subprocess.Popen[bytes]) -> Any:
    # A fork of the worker keeps the pipe open, so the pipe alone does not tell that the worker is gone.
    while worker.poll() is None:
        with contextlib.suppress(EOFError, ConnectionError):
            if pipe.poll(_POLL_SECONDS):
                return pipe.recv()
            continue
        worker.wait()
    if (status := worker.returncode) >= 0:
        raise ChildProcessError(f"Your code ended its process, with status {status}, before there was a result.")
    cause = " The system does that when memory runs out." if -status == signal.SIGKILL else ""
    raise ChildProcessError(f"Your code's process was ended by signal {-status} ({signal.strsignal(-status)}).{cause}")


def _end(worker: subprocess.Popen[bytes], protection: Protection) -> None:
    """End the worker and all its descendants, and write out the allowed paths.

    The worker is killed first, or it would report the end of its data loaders as their failure.
    """
    with signals.ignored():
        family = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(worker.pid).children(recursive=True) if worker.poll() is None else []
        worker.kill()
        worker.wait()
        processes.end([*family, *processes.marked_with(protection.folder)])
        protection.deliver()
