"""Runs a script with listeners attached, in each of its ranks, until they have seen enough or the script ends."""

import dataclasses
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from fp16doctor.errors import is_out_of_memory
from fp16doctor.launch import children, launcher, worker
from fp16doctor.launch.script import Ending, Script, exits_reported_to
from fp16doctor.launch.worker import Link, Remote, Services
from fp16doctor.listeners.ranks import alone
from fp16doctor.listeners.ranks.board import Board, Done, Joined, Request, Started, Stopped
from fp16doctor.listeners.ranks.gathering import Gathering
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.runtime import parallel

# Attaches listeners to a loop, and gives the function that makes their result.
Listen = Callable[[Loop, Services], Callable[[Ending], Any]]


def follow(script: Script, launched_with: Mapping[str, str], listen: Listen, link: Link) -> NoReturn:
    """Run the script, and end the job with the result of the function that `listen` returns.

    The script is stopped by never returning to it, so its `except` and `finally` blocks and exit handlers do not run.

    Args:
        launched_with: The settings of torchrun or `accelerate launch`, if there was one.
        listen: Attaches the listeners. It must be picklable, since it is sent to the script's other processes.
    """
    # A script that does not exist or compile is refused before torch is patched.
    script.path()
    launcher.become_first_rank(launched_with)
    first = _Process(listen, str(Path.cwd()), str(Path(tempfile.gettempdir(), f"fp16doctor-ranks-{os.getpid()}")), link)
    first.arrive()
    _ranks = launcher.start_other_ranks(script, launched_with)
    first.halt(script.execute())


class _Process:
    """One of the script's processes, with its loop and listeners. Implements `children.Follower` and `Services`.

    Only the first process has the `link` to the command. The others post their calls and results on the board.
    """

    follows_daemons = False

    def __init__(self, listen: Listen, folder: str, board: str, link: Link | None = None) -> None:
        self._listen, self._folder, self._board, self._link = listen, folder, Board(board), link
        self._process, self._exit = os.getpid(), os._exit
        # None until this process is known to be a rank.
        self._rank: int | None = None
        # Whether it has called a model or run a backward pass.
        self._has_worked = False
        self._gathering: threading.Thread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Process, (self._listen, self._folder, self._board.path)

    def service(self, name: str) -> Any:
        return Remote(functools.partial(self._call, name))

    def arrive(self) -> None:
        self._loop = Loop(stop=lambda: self.halt(Ending()))
        self._loop.hold(exits_reported_to(self.halt))
        self._loop.hold(children.followed(self))
        self._loop.on(events.ModuleCall, self._on_work)
        self._loop.on(events.Backward, self._on_work)
        self._conclude = self._listen(self._loop, self)

    def started(self, process: int, kind: str) -> None:
        self._board.post(Started(process, kind))
        if self._link is not None and self._gathering is None:
            # Gather on another thread, since this one may be waiting for the children or training beside them.
            work = Gathering(self._board, lambda one: self._call(one.service, one.method, *one.args, **one.kwargs))
            self._gathering = threading.Thread(target=self._link.finish, args=(work.result,), daemon=True)
            self._gathering.start()
            if self._rank is not None:
                self._board.post(Joined(self._process, self._rank))

    def begin(self, kind: str) -> None:
        if self._process != os.getpid():
            self._loop.hold(exits_reported_to(self.halt))
        self._process, self._link, self._gathering, self._rank, self._has_worked = os.getpid(), None, None, None, False
        if kind == children.RANK:
            self._join()

    def end(self, ending: Ending) -> None:
        """Report a child's result. Only a rank's exception ends the run; any other child's is left to its parent."""
        if ending.crash is not None and self._rank is not None:
            self.halt(ending)
        if self._has_worked:
            self._report(ending, ends_the_run=False)
        else:
            self._board.post(Done(self._process, 0, None, matters=False, ends_the_run=False))

    def halt(self, ending: Ending) -> NoReturn:
        """Deliver this process's result, and never return to the script."""
        if os.getpid() != self._process:
            # A fork that is not followed has inherited our listeners.
            self._exit(0)
        if self._link is not None and self._gathering is None:
            self._link.finish(functools.partial(self._result, ending))
        self._report(ending, ends_the_run=True)
        # Wait to be killed by the command. Exiting would look like a crash to the other ranks.
        while True:
            threading.Event().wait()

    def _report(self, ending: Ending, ends_the_run: bool) -> None:
        self._board.post(Stopped(self._process))
        try:
            outcome = self._result(ending)
        except BaseException as error:
            outcome = worker.portable(error)
        matters = self._has_worked or ending.crash is not None
        self._board.post(Done(self._process, self._rank or 0, outcome, matters, ends_the_run))

    def _result(self, ending: Ending) -> Any:
        """Restore torch and compute the listeners' result, with collectives answered locally."""
        worker.silence()
        self._loop.close()
        os.chdir(self._folder)
        if ending.crash is not None and is_out_of_memory(ending.crash):
            raise ending.crash
        with alone.as_if_all_were_alike():
            result = self._conclude(ending)
        if not alone.collectives_so_far() or not hasattr(result, "run"):
            return result
        run = dataclasses.replace(result.run, caveats=(*result.run.caveats, alone.CAVEAT))
        return dataclasses.replace(result, run=run)

    def _on_work(self, call: events.ModuleCall | events.Backward) -> Any:
        """Count this process as a rank once it runs a backward pass, or calls a model in a process group."""
        if isinstance(call, events.Backward) or call.model is not None:
            self._has_worked = True
            is_rank = self._rank is None and (isinstance(call, events.Backward) or parallel.is_distributed())
            if is_rank and os.getpid() == self._process:
                self._join()
        return call.proceed()

    def _join(self) -> None:
        self._rank = parallel.rank()
        if self._link is None or self._gathering is not None:
            self._board.post(Joined(self._process, self._rank))

    def _call(self, service: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call one of the command's services: directly in the first process, and through the board in the others."""
        if self._link is not None:
            return getattr(self._link.service(service), method)(*args, **kwargs)
        if self._rank and (service, method) == ("progress", "update"):
            # The first rank's progress stands for all.
            return None
        result, error = self._board.answer_to(self._board.post(Request(service, method, args, kwargs)))
        if error is not None:
            raise error
        return result
