"""Hooks into the processes that a script starts for its ranks, before any of the script's code runs in them.

Two kinds are followed: processes of `multiprocessing`, which `mp.spawn` uses, apart from a data loader's workers; and
each Python subprocess that is given a LOCAL_RANK of its own, as Lightning and torchrun do.
"""

import base64
import contextlib
import functools
import os
import pickle
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol

from fp16doctor import credentials
from fp16doctor.launch.script import Ending, Script

Original = Callable[..., Any]

# The `kind` of a process that was started with a LOCAL_RANK. Any other's is the name of its function or module.
RANK = "rank"
_DATA_LOADER = "_worker_loop"
_VARIABLE = "FP16DOCTOR_FOLLOWER"
_TORCHRUN = "torch.distributed.run"
_LAUNCHERS = (_TORCHRUN, "torch.distributed.launch")
_FLAGS_WITH_A_VALUE = ("-W", "-X")


class Follower(Protocol):
    """Callbacks for the life of each followed child process. It is pickled to reach children that are not forks."""

    # Whether to follow a pool's workers and other daemons, which are killed and never end by themselves.
    follows_daemons: bool

    def started(self, process: int, kind: str) -> None:
        """Called in the parent with the child's pid, once the child exists."""

    def arrive(self) -> None:
        """Called in a new interpreter before the script is imported. Not in a fork, which has the parent's state."""

    def begin(self, kind: str) -> None:
        """Called in the child just before its target function or script runs."""

    def end(self, ending: Ending) -> None:
        """Called in the child after its work. If this returns, the child exits as it would have."""


@contextlib.contextmanager
def followed(follower: Follower) -> Iterator[None]:
    """Patch `multiprocessing` and `subprocess`, so that `follower` is called for children and their descendants."""
    starting: list[BaseProcess] = []

    def is_followed(process: BaseProcess, kind: str) -> bool:
        return not process.daemon or (follower.follows_daemons and kind != _DATA_LOADER)

    def start(original: Original, process: BaseProcess) -> None:
        kind = _kind_of(process)
        starting.append(process)
        try:
            original(process)
        finally:
            starting.remove(process)
        if is_followed(process, kind) and process.pid is not None:
            follower.started(process.pid, kind)

    def preparation(original: Original, name: str) -> Any:
        is_wanted = any(one.name == name and is_followed(one, _kind_of(one)) for one in starting)
        return original(name) | ({__name__: _Arrival(follower)} if is_wanted else {})

    def bootstrap(original: Original, process: BaseProcess, *args: Any, **kwargs: Any) -> Any:
        if is_followed(process, _kind_of(process)):
            vars(process)["run"] = functools.partial(_run, follower, _kind_of(process), process.run)
        return original(process, *args, **kwargs)

    with (
        _around(BaseProcess, "start", start),
        _around(BaseProcess, "_bootstrap", bootstrap),
        _around(spawn, "get_preparation_data", preparation),
        _around(subprocess.Popen, "__init__", functools.partial(_popen, follower)),
    ):
        yield


def main(kind: str, is_module: bool) -> None:
    """Entry point of a followed subprocess: run the script in `sys.argv` under the follower in the environment."""
    follower = pickle.loads(zlib.decompress(base64.b64decode(os.environ.pop(_VARIABLE))))
    script = Script(sys.argv[1], tuple(sys.argv[2:]), is_module)
    credentials.remember(script.arguments)
    follower.arrive()
    follower.begin(kind)
    ending = script.execute()
    follower.end(ending)
    if ending.crash is not None:
        raise ending.crash


class _Arrival:
    """Calls `follower.arrive()` as it is unpickled, which is the first thing that a spawned Python does."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._follower, sys.argv[1:])


def _arrive(follower: Follower, arguments: Sequence[str]) -> None:
    credentials.remember(arguments)
    follower.arrive()


def _run(follower: Follower, kind: str, work: Callable[[], None]) -> None:
    """Run the work of a `multiprocessing` child between the follower's `begin` and `end`."""
    follower.begin(kind)
    try:
        work()
    except SystemExit as stop:
        # `mp.spawn` turns an exception into an exit status, so the real error is the exit's context.
        follower.end(Ending((stop.__context__ or stop) if stop.code else None))
        raise
    except Exception as error:
        follower.end(Ending(error))
        raise
    follower.end(Ending())


def _kind_of(process: BaseProcess) -> str:
    return str(getattr(vars(process).get("_target"), "__qualname__", type(process).__qualname__))


def _popen(follower: Follower, original: Original, process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
    """Replace `Popen.__init__`: start a rank or torchrun through `main`, and any other command unchanged."""
    environment: Mapping[Any, Any] = os.environ if kwargs.get("env") is None else kwargs["env"]
    is_plain = isinstance(args, (list, tuple)) and args and not more and not kwargs.get("shell")
    flags, script = _python_command(list(map(os.fsdecode, args))) if is_plain else ([], None)
    is_rank = environment.get("LOCAL_RANK") not in (None, os.environ.get("LOCAL_RANK"))
    if script is None or not (is_rank or script.target in _LAUNCHERS):
        original(process, args, *more, **kwargs)
        return
    kind = RANK if is_rank else script.target
    call = f"from {__name__} import main; main({kind!r}, {script.is_module})"
    packed = base64.b64encode(zlib.compress(pickle.dumps(follower))).decode()
    words = [sys.executable, *flags, "-c", call, script.target, *script.arguments]
    original(process, words, **kwargs | {"env": {**environment, _VARIABLE: packed}})
    follower.started(process.pid, kind)


def _python_command(words: list[str]) -> tuple[list[str], Script | None]:
    """Split a command into interpreter flags and a script. The script is None unless it is for this Python."""
    program = Path(shutil.which(words[0]) or words[0]).absolute()
    if program.stem == "torchrun":
        return [], Script(_TORCHRUN, tuple(words[1:]), is_module=True)
    at = 1
    while words[at:] and words[at].startswith("-") and words[at] not in ("-c", "-m"):
        at += 2 if words[at] in _FLAGS_WITH_A_VALUE else 1
    is_module = words[at : at + 1] == ["-m"]
    is_ours = program.name.startswith("python") and program.parent == Path(sys.executable).parent
    if not is_ours or not (rest := words[at + is_module :]) or rest[0] == "-c":
        return [], None
    return words[1:at], Script(rest[0], tuple(rest[1:]), is_module)


@contextlib.contextmanager
def _around(owner: Any, name: str, around: Original) -> Iterator[None]:
    """Patch an attribute for the length of the block, so that calling it calls `around(original, ...)`."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))
    try:
        yield
    finally:
        setattr(owner, name, original)
