"""Where a study lives, and the name that ties it to one model and one set of options."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from fp16doctor.errors import InputError
from fp16doctor.execution.summaries import versions
from fp16doctor.records.files import check_writable
from fp16doctor.tuning.evaluator import TrialEvaluator

# Part of each study's name. Trials of another format stay in the storage, under their own name.
STUDY_FORMAT = 1
# A killed process leaves its lock behind. Writes take milliseconds.
_LOCK_SECONDS = 5
_CONNECT_ATTEMPTS = 4


def open_storage(where: str | None) -> BaseStorage:
    if where is None:
        return InMemoryStorage()
    return _database(where) if "://" in where else _journal(Path(where))


def study_name(evaluator: TrialEvaluator, options: dict[str, Any]) -> str:
    runner = evaluator.reference.runner
    first = evaluator.snapshots(1)[0]
    with evaluator.reference.at(first):
        # Weights and data may come from files that the model file only names. Few digits, for workers on other CPUs.
        sizes = [f"{float(weight.detach().abs().sum()):.3g}" for weight in runner.model.parameters()]
    identity = {
        "files": [hashlib.sha256(path.read_bytes()).hexdigest() for path in runner.workload.files if path.is_file()],
        "switches": evaluator.space.switches,
        "values": [f"{first.loss:.4g}", *sizes],
        "device": runner.device.type,
        "torch": versions()["torch"],
        "options": options,
    }
    return f"fp16doctor-{STUDY_FORMAT}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}"


def _journal(path: Path) -> BaseStorage:
    check_writable(path)
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            # Optuna would append to whatever file it is given.
            if not file.read(16).startswith(b'{"op_code"'):
                raise InputError(f"{path} is not an Optuna journal. Name a new file for --storage.")
    try:
        return JournalStorage(JournalFileBackend(str(path), JournalFileOpenLock(str(path), _LOCK_SECONDS)))
    except ValueError as error:
        raise InputError(f"The journal {path} is damaged ({error}). Move it away to start afresh.") from None


def _database(url: str) -> BaseStorage:
    for attempt in range(_CONNECT_ATTEMPTS):
        try:
            return RDBStorage(url)
        except (ImportError, ValueError, sqlalchemy.exc.ArgumentError) as error:
            hint = "For PostgreSQL, use postgresql://… and pip install 'fp16doctor[postgres]'."
            raise InputError(f"Cannot use that database URL ({type(error).__name__}). {hint}") from None
        except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError, RuntimeError) as error:
            # Workers that start together race to create the tables.
            failure = str(error).splitlines()[0]
            time.sleep(0.5 * attempt)
    raise InputError(f"Cannot open {sqlalchemy.make_url(url).render_as_string()}: {failure}")
