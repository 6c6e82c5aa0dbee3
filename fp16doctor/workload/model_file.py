"""Runs the user's model file."""

import ast
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from fp16doctor.emulation.switch import cuda_means_cpu
from fp16doctor.errors import InputError, suggestion, user_code
from fp16doctor.launch.script import read_code
from fp16doctor.workload.workload import Workload

# A DataLoader's spawned worker finds the file's classes by importing this name, and the file through this variable.
_MODULE_NAME = "fp16doctor.workload.users_file"
PATH_VARIABLE = "FP16DOCTOR_MODEL_FILE"
REQUIRED = ("build_model", "batches", "loss")
_SIGNATURES = {
    "build_model": (),
    "batches": (),
    "loss": ("model", "batch"),
    "build_optimizer": ("model",),
    "infer": ("model", "batch"),
}


def execute(path: Path) -> ModuleType:
    code, path = read_code(path), path.resolve()
    module = sys.modules[_MODULE_NAME] = ModuleType(_MODULE_NAME)
    module.__file__ = os.environ[PATH_VARIABLE] = str(path)
    # It stays there, as the file's functions may import their neighbours later.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    # A file that parses its arguments must not see ours.
    sys.argv = [str(path)]
    with user_code(path.name), cuda_means_cpu():
        exec(compile(code, str(path), "exec", dont_inherit=True), vars(module))
    return module


def describe(module: ModuleType, source: str) -> Workload:
    infer = module.infer if _fits(getattr(module, "infer", None), _SIGNATURES["infer"]) else None
    for name, parameters in _SIGNATURES.items():
        function, wanted = getattr(module, name, None), f"{name}({', '.join(parameters)})"
        if (name == "infer" and not _fits(function, parameters)) or (function is None and name == "build_optimizer"):
            # A file may well have an `infer` that is not meant for us.
            continue
        if function is None and name == "loss" and infer is not None:
            continue
        if not callable(function):
            others = (other for other, value in vars(module).items() if inspect.isfunction(value))
            hint = suggestion(name, set(others) - set(_SIGNATURES)) or " `fp16doctor init` writes a starter file."
            raise InputError(f"{source} has no function {wanted}.{hint}")
        try:
            inspect.signature(function).bind(*parameters)
        except TypeError as error:
            raise InputError(f"{source}: {name} must be callable as {wanted}: {error}.") from None
    optimizer = getattr(module, "build_optimizer", None)
    files = local_files(Path(str(module.__file__)).parent)
    loss = getattr(module, "loss", _no_loss)
    return Workload(source, module.build_model, module.batches, loss, optimizer, files=files, infer=infer)


def _fits(function: Any, parameters: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError):
        return False
    return True


def _no_loss(model: Any, batch: Any) -> Any:
    raise InputError("The file has infer() but no function loss(model, batch). Add one, or pass --mode inference.")


def local_files(folder: Path) -> tuple[Path, ...]:
    """The files that have been imported from this folder."""
    # Through `vars`, since a lazy module imports whatever it is asked for.
    names = (getattr(imported, "__dict__", {}).get("__file__") for imported in list(sys.modules.values()))
    paths = {Path(name) for name in names if isinstance(name, str) and name.startswith(str(folder))}
    return tuple(sorted(path for path in paths if "site-packages" not in path.relative_to(folder.parent).parts))


def gives_the_functions(code: bytes) -> bool:
    """Whether a file defines or imports all that a model file needs. Running a script to find out would train it."""
    given = set()
    for statement in _top_level(ast.parse(code)):
        if isinstance(statement, ast.FunctionDef) and _takes(statement.args, len(_SIGNATURES.get(statement.name, ()))):
            given.add(statement.name)
        elif isinstance(statement, ast.ImportFrom):
            given |= {alias.asname or alias.name for alias in statement.names}
        elif isinstance(statement, ast.Assign) and isinstance(statement.value, (ast.Lambda, ast.Name, ast.Attribute)):
            given |= {target.id for target in statement.targets if isinstance(target, ast.Name)}
    return given >= set(REQUIRED) or given >= {"build_model", "batches", "infer"}


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if isinstance(child, (ast.If, ast.Try, ast.ExceptHandler)):
            yield from _top_level(child)


def _takes(parameters: ast.arguments, count: int) -> bool:
    positional = len(parameters.posonlyargs) + len(parameters.args)
    return positional - len(parameters.defaults) <= count and (count <= positional or parameters.vararg is not None)
