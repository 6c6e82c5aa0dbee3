"""The command's side of file protection: a temporary folder for what is held back, and the paths that pass through."""

import contextlib
import getpass
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fp16doctor.errors import InputError
from fp16doctor.launch import overlay, pruning
from fp16doctor.launch.overlay.changes import Overlay
from fp16doctor.launch.overlay.programs import PROGRAMS

_DEVICES = ("/dev", "/proc")
# Each of these trackers would start a run on its server. `overlay.uploads` covers a script that overrides them.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
# Every Python that has the folder on its PYTHONPATH runs this as it starts, whether or not it has fp16doctor.
_SITECUSTOMIZE = """\
import importlib.util, os, sys
try:
    spec = importlib.util.spec_from_file_location("_fp16doctor_overlay", {package!r})
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    package.install(*{settings!r})
except Exception as error:
    sys.stderr.write("fp16doctor cannot hold back the writes of %s: %r\\n" % (sys.executable, error))
    os._exit(1)
"""
_PROGRAM = "import sys, _fp16doctor_overlay.programs as programs; sys.exit(programs.main(*sys.argv[1:]))"
# The names found at the top level of the Hugging Face Hub's cache and torch.hub's.
_CACHES_OWN = re.compile(r"(models|datasets|spaces)--.*|\..*|CACHEDIR.TAG|version.*txt|checkpoints|trusted_list")


class Protection:
    """The overlay folder and settings of one launch. Writes to the `allowed` paths and to caches reach the disk."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = [Path(path).expanduser().resolve() for path in allowed]
        self._project, self._made = Path.cwd(), list[Path]()
        self.folder = os.path.realpath(tempfile.mkdtemp(prefix="fp16doctor-"))
        self._temporary, self._boot = Path(self.folder, "tmp"), Path(self.folder, "boot")
        self._passing = [self._temporary, *filter(self._holds_nothing_else, _caches()), *self._allowed]
        self.writable = [self.folder, *_DEVICES, *map(str, self._passing)]
        project = None if any(map(self._project.is_relative_to, self._allowed)) else str(self._project)
        is_new = {str(path): not os.path.lexists(path) for path in self._allowed}
        self._settings = (self.folder, self.writable[1:], project, is_new)

    def prepare(self) -> None:
        """Write the `sitecustomize` and the shell wrappers, and create each missing path that passes through.

        Landlock can only allow a path that exists.
        """
        for path in (self._boot, *self._passing):
            missing = [one for one in (path, *path.parents) if not os.path.lexists(one)]
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                is_file = path in self._allowed and path.suffix[1:2].isalpha()
                path.touch(exist_ok=False) if is_file else path.mkdir()
                self._made = missing + self._made
        source = _SITECUSTOMIZE.format(package=overlay.__file__, settings=self._settings)
        (self._boot / "sitecustomize.py").write_text(source, encoding="utf-8")
        for name in PROGRAMS if os.name == "posix" else ():
            words = shlex.join([sys.executable, "-P", "-c", _PROGRAM, str(self._boot), name])
            source = f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(self._boot))} exec {words} "$@"\n'
            (self._boot / name).write_text(source, encoding="utf-8")
            (self._boot / name).chmod(0o700)

    def stand_in(self, file: str, content: bytes) -> None:
        """Have the script see this content in place of a file's own. The file itself is never written to."""
        files = Overlay(*self._settings)
        if not files.is_held(held := files.copy_to_change(files.find(file))):
            raise InputError(f"{file} lies in a cache or under --allow-writes, where no patch can be tried.")
        Path(held).write_bytes(content)

    def _holds_nothing_else(self, cache: Path) -> bool:
        """Whether a cache folder is safe to leave writable. HF_HUB_CACHE=models may name one with the user's work."""
        if self._project.is_relative_to(cache):
            return False
        if not cache.is_relative_to(self._project) or not cache.is_dir():
            return True
        is_named_so = re.search(r"cache|^\.|torchinductor|nltk_data", str(cache.relative_to(self._project)))
        return bool(is_named_so) or all(_CACHES_OWN.fullmatch(entry.name) for entry in cache.iterdir())

    def environment(self) -> dict[str, str]:
        """The worker's environment: the overlay's boot folder first on its paths, a private TMPDIR, no trackers."""

        def before(name: str, first: str, separator: str) -> dict[str, str]:
            return {name: separator.join(filter(None, (first, os.environ.get(name))))}

        return {
            **os.environ,
            **_TRACKERS_OFF,
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self._temporary)),
            **before("PYTHONPATH", str(self._boot), os.pathsep),
            **before("PATH", str(self._boot), os.pathsep),
            # A stopped script never closes its workers' queues, which is no leak to warn of.
            **before("PYTHONWARNINGS", "ignore:resource_tracker:UserWarning", ","),
            "TORCHINDUCTOR_CACHE_DIR": str(_inductor_cache()),
        }

    def deliver(self) -> None:
        """Copy to the disk each allowed path that ended up in the overlay, as when the script replaced it whole."""
        files = Overlay(*self._settings)
        for path in self._allowed:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if (actual := files.find(str(path)).actual) != str(path) and os.path.lexists(actual):
                    if files.is_placeholder(str(path)):
                        _remove_if_empty(path)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    files.copy(actual, str(path))
                    self._made = [one for one in self._made if one != path]

    def prune(self, since: float) -> list[str]:
        """Truncate the old checkpoints that are held back, to save disk space, and return their paths."""
        return pruning.prune(Overlay(*self._settings), since)

    def held_back(self) -> list[str]:
        """The outermost paths that the script would have changed, relative to the project if they lie in it."""
        changed = set(map(Path, Overlay(*self._settings).changed()))
        delivered = {*self._passing, *(parent for path in self._allowed for parent in path.parents)}
        changed -= {path for path in changed if path in delivered or not set(self._allowed).isdisjoint(path.parents)}
        outermost = sorted(path for path in changed if changed.isdisjoint(path.parents))
        return [str(one.relative_to(self._project) if one.is_relative_to(self._project) else one) for one in outermost]

    def remove(self) -> None:
        """Delete all that was held back, and each folder that was made for the script and has stayed empty."""
        remove_folder(self.folder)
        for path in self._made:
            _remove_if_empty(path)


def remove_folder(folder: str) -> None:
    """Like `rmtree`, but also where the script has made a folder read-only."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            path.rmdir()
        elif not path.stat().st_size:
            path.unlink()


def _caches() -> list[Path]:
    """The download and compiler caches, wherever the environment puts them."""

    def at(variable: str, default: str | Path) -> Path:
        return Path(os.path.realpath(os.path.expanduser(os.environ.get(variable) or default)))  # noqa: PTH111

    cache = at("XDG_CACHE_HOME", "~/.cache")
    hub = at("HF_HOME", cache / "huggingface")
    made_if_missing = [
        at("HF_HUB_CACHE", at("HUGGINGFACE_HUB_CACHE", hub / "hub")),
        *(at(f"HF_{name.upper()}_CACHE", hub / name) for name in ("xet", "datasets", "modules", "assets")),
        at("", at("TORCH_HOME", cache / "torch") / "hub"),
        at("TORCH_EXTENSIONS_DIR", cache / "torch_extensions"),
        at("TRITON_CACHE_DIR", at("TRITON_HOME", "~") / ".triton"),
        _inductor_cache(),
    ]
    others = [
        *(at("", cache / name) for name in ("torch/kernels", "pip", "matplotlib", "whisper", "clip", "kagglehub")),
        *(at(name, hub / "hub") for name in ("TRANSFORMERS_CACHE", "SENTENCE_TRANSFORMERS_HOME")),
        at("CUDA_CACHE_PATH", "~/.nv"),
        at("", "~/nltk_data"),
    ]
    return [*made_if_missing, *filter(os.path.isdir, others)]


def _inductor_cache() -> Path:
    """Inductor's usual cache folder. Left to its default, it would move into the script's private TMPDIR."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = "unknown_user"
    default = Path(tempfile.gettempdir(), f"torchinductor_{user}")
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default).resolve()
