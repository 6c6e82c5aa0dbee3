"""Where a study lives, and the name that ties it to one model and one set of options."""

import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from torch import Tensor

from fp16doctor.errors import InputError
from fp16doctor.records.files import check_writable
from fp16doctor.replay.summaries import versions
from fp16doctor.tuning.evaluator import TrialEvaluator

# Part of each study's name. Trials of another format stay in the storage, under their own name.
STUDY_FORMAT = 1
# A killed process leaves its lock behind. Writes take milliseconds.
_LOCK_SECONDS = 5
_CONNECT_ATTEMPTS = 4
_JOURNAL_START = b'{"op_code"'


def open_storage(where: str | None) -> BaseStorage:
    if where is None:
        return InMemoryStorage()
    return _database(where) if "://" in where else _journal(Path(where))


def open_study(
    storage: BaseStorage, sampler: BaseSampler, evaluator: TrialEvaluator, options: dict[str, Any], batches: int
) -> optuna.Study:
    """A study whose trials saw other batches is left as it is, and another is started beside it."""
    name = _study_name(evaluator, options)
    # Few digits, for workers on other CPUs.
    losses = _digest([f"{snapshot.loss:.4g}" for snapshot in evaluator.snapshots(batches)])
    study = optuna.create_study(storage=storage, sampler=sampler, study_name=name, load_if_exists=True)
    if "losses" not in study.user_attrs:
        study.set_user_attr("losses", losses)
    if study.user_attrs["losses"] == losses:
        return study
    return optuna.create_study(storage=storage, sampler=sampler, study_name=f"{name}-{losses}", load_if_exists=True)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _size(weight: Tensor) -> float:
    """Weights that were not loaded in FP32 are sampled, since summing them all would take a wider copy."""
    values = weight.detach()
    if values.is_meta:
        return 0.0
    return float(
        (values if values.element_size() >= 4 else values.reshape(-1)[:: values.numel() // 4096 + 1].float())
        .abs()
        .sum()
    )


def _study_name(evaluator: TrialEvaluator, options: dict[str, Any]) -> str:
    runner = evaluator.reference.runner
    first = evaluator.snapshots(1)[0]
    with evaluator.reference.at(first):
        # Weights and data may come from files that the model file only names. Few digits, for workers on other CPUs.
        sizes = [f"{_size(weight):.3g}" for weight in runner.model.parameters()]
    identity = {
        "files": [hashlib.sha256(path.read_bytes()).hexdigest() for path in runner.workload.files if path.is_file()],
        "switches": evaluator.space.switches,
        "values": [f"{first.loss:.4g}", *sizes],
        "device": runner.device.type,
        "torch": versions()["torch"],
        "options": options,
    }
    return f"fp16doctor-{STUDY_FORMAT}-{_digest(identity)}"


def _journal(path: Path) -> BaseStorage:
    check_writable(path)
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            # Optuna would append to whatever file it is given.
            if not _JOURNAL_START.startswith(file.read(len(_JOURNAL_START))):
                raise InputError(f"{path} is not an Optuna journal. Name a new file for --storage.")
        _drop_cut_line(path)
    try:
        return JournalStorage(JournalFileBackend(str(path), JournalFileOpenLock(str(path), _LOCK_SECONDS)))
    except ValueError as error:
        raise InputError(f"The journal {path} is damaged ({error}). Move it away to start afresh.") from None


def _drop_cut_line(path: Path) -> None:
    """A full disk or a power cut can end the file inside a record, and the next would be appended to that."""
    lock = JournalFileOpenLock(str(path), _LOCK_SECONDS)
    lock.acquire()
    try:
        content = path.read_bytes()
        if not content.endswith(b"\n"):
            os.truncate(path, content.rfind(b"\n") + 1)
    finally:
        lock.release()


def _database(url: str) -> BaseStorage:
    if url.partition("?")[0].count("@") > 1:
        # Part of the password would be taken for the host, and shown as that.
        raise InputError("The database URL has two @ signs. Write one in a password as %40.")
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
    parsed = sqlalchemy.make_url(url)
    # A password may also be among the options, under any of several names, and the driver may repeat it.
    options = [
        value for key, values in parsed.normalized_query.items() for value in values if key not in ("host", "port")
    ]
    for secret in filter(None, [parsed.password, *options]):
        failure = failure.replace(secret, "***")
    where = sqlalchemy.URL.create(parsed.drivername, host=parsed.host, port=parsed.port)
    raise InputError(f"Cannot open the database at {where}: {failure}")
