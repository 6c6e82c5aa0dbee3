"""Follows a script with a listener, until that has seen enough or the script ends."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from fp16doctor.errors import is_out_of_memory
from fp16doctor.launch.script import Ending, Script, exits_reported_to
from fp16doctor.launch.worker import Link
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop


def follow(script: Script, listen: Callable[[Loop], Callable[[Ending], Any]], link: Link) -> NoReturn:
    """Run the script, and end the job with the result of the function that `listen` returns.

    A script is stopped by never being returned to. So no `except`, `finally` or exit handler of its own gets a turn.
    """
    folder = Path.cwd()
    # A script that does not exist or compile is refused before torch is patched.
    script.path()

    def conclude(ending: Ending) -> Any:
        link.silence()
        loop.close()
        os.chdir(folder)
        if ending.crash is not None and is_out_of_memory(ending.crash):
            raise ending.crash
        return then(ending)

    def end(ending: Ending) -> NoReturn:
        link.finish(lambda: conclude(ending))

    loop = Loop(stop=lambda: end(Ending()))
    loop.hold(exits_reported_to(end))
    keep_to_one_process(loop, warnings.warn)
    then = listen(loop)
    end(script.execute())


def keep_to_one_process(loop: Loop, complain: Callable[[str], None]) -> None:
    """Run a lone spawned worker in this process, where it can be followed, and `complain` of several."""

    def on_spawn(call: events.Spawn) -> Any:
        count = call.argument(2, "nprocs") or 1
        if count == 1 and call.argument(3, "join") is not False:
            call.argument(0, "fn")(0, *(call.argument(1, "args") or ()))
            return None
        complain(
            f"The script spawns {count} processes, which fp16doctor cannot follow. Give it one GPU, as with "
            "CUDA_VISIBLE_DEVICES=0, or start its ranks with torchrun."
        )
        return call.proceed()

    loop.on(events.Spawn, on_spawn)
