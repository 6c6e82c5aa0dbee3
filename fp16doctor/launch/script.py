"""Runs the user's script in this process, as `python train.py` or `python -m package.module` would."""

import builtins
import contextlib
import importlib.machinery
import os
import runpy
import shlex
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from fp16doctor import credentials
from fp16doctor.errors import InputError, suggestion


class Ending(NamedTuple):
    """How a script ended: the exception that it raised, if any, and its globals if it ran to its last line."""

    crash: BaseException | None = None
    names: dict[str, Any] | None = None


@dataclass(frozen=True)
class Script:
    """A file or, with `is_module`, a module's dotted name, and its own arguments."""

    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def __str__(self) -> str:
        return f"-m {self.target}" if self.is_module else self.target

    def command(self) -> str:
        """The script and its arguments as a shell takes them, with placeholders for secrets."""
        return " ".join(["-m"] * self.is_module + [shlex.quote(self.target), *credentials.shell_words(self.arguments)])

    def path(self) -> Path:
        """Find the script's file, without running any `__init__.py`. Raises InputError if missing or invalid."""
        path = self._module_path() if self.is_module else Path(self.target)
        read_code(path)
        return path.resolve()

    def execute(self, caught: type[BaseException] = Exception) -> Ending:
        """Run the script as this process's `__main__`, which it then stays.

        SystemExit and exceptions of the type `caught` are returned in the Ending. An exit with status 0 is no crash.
        """
        path, process = self.path(), os.getpid()
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
        sys.argv = [self.target, *self.arguments]
        # Replace the entry that Python put first on the path for our own command.
        sys.path[: int(not sys.flags.safe_path)] = [str(Path.cwd() if self.is_module else path.parent)]
        try:
            if self.is_module:
                # What the interpreter itself calls for -m. `run_module` would take `__main__` away again.
                runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
            else:
                main.__file__ = file = os.path.abspath(self.target)  # noqa: PTH100 (Python resolves no link here)
                main.__loader__ = importlib.machinery.SourceFileLoader("__main__", file)
                exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), vars(main))
            ending = Ending(None, vars(main))
        except (caught, SystemExit) as error:
            # Drop our frame, so that the traceback starts in the script, as it does under plain Python.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            ending = Ending(None if isinstance(error, SystemExit) and not error.code else error)
        if os.getpid() != process:
            _end_forked_child(ending.crash)
        return ending

    def _module_path(self) -> Path:
        folders, spec = [str(Path.cwd()), *sys.path], None
        for part in (*self.target.split("."), "__main__"):
            spec = importlib.machinery.PathFinder.find_spec(part, folders) if part else None
            if spec is None or spec.submodule_search_locations is None:
                break
            folders = list(spec.submodule_search_locations)
        if spec is None or spec.origin is None or part not in ("__main__", self.target.rpartition(".")[2]):
            raise InputError(f"There is no module {self.target} to run, in this folder or installed.")
        return Path(spec.origin)


def read_code(path: Path) -> bytes:
    """The source of a Python file. Raises InputError if it is missing or does not compile."""
    if not path.is_file():
        neighbours = (neighbour.name for neighbour in path.parent.glob("*.py"))
        hub = " A hub model is written hf:NAME." if not path.suffix else ""
        raise InputError(f"There is no file {path}.{suggestion(path.name, neighbours)}{hub}")
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".ipynb"):
        raise InputError(f"{path} is not a Python file. Weights go to --checkpoint; notebooks call fp16doctor.scan().")
    try:
        code = path.read_bytes()
        compile(code, str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: syntax error: {error.msg}.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as Python: {error}.") from None
    return code


@contextlib.contextmanager
def exits_reported_to(end: Callable[[Ending], NoReturn]) -> Iterator[None]:
    """Patch `os._exit` so that a call on this thread goes to `end` as a crash, and does not kill the process."""
    stock, caller = os._exit, (os.getpid(), threading.get_ident())

    def _exit(status: int) -> NoReturn:
        if (os.getpid(), threading.get_ident()) == caller:
            end(Ending(SystemExit(f"os._exit({status})")))
        stock(status)

    os._exit = _exit
    try:
        yield
    finally:
        os._exit = stock


def exit_status(crash: BaseException | None) -> int:
    """The status that Python would exit with after this exception, or after none."""
    if isinstance(crash, SystemExit) and isinstance(crash.code, int):
        return crash.code
    return int(crash is not None)


def _end_forked_child(crash: BaseException | None) -> None:
    """End a fork that has come to the end of the script, so that it writes no report of its own."""
    if isinstance(crash, Exception):
        traceback.print_exception(crash)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_status(crash))
