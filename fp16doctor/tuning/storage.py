"""Where a study lives: in a journal file, a database or memory."""

import contextlib
import os
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import optuna
import sqlalchemy
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from fp16doctor.errors import InputError
from fp16doctor.records.files import check_writable

# A lock older than this was left by a killed process, since writes take milliseconds.
_LOCK_SECONDS = 5
_CONNECT_ATTEMPTS = 4
_JOURNAL_START = b'{"op_code"'


def open_storage(where: str | None) -> BaseStorage:
    """Open a database URL or a journal file's path. None gives a storage in memory."""
    if where is None:
        return InMemoryStorage()
    return _database(where) if "://" in where else _journal(Path(where))


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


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
    """Cut off a last record that a full disk or a power cut left incomplete, so the next is not appended to it."""
    lock = JournalFileOpenLock(str(path), _LOCK_SECONDS)
    lock.acquire()
    try:
        content = path.read_bytes()
        if not content.endswith(b"\n"):
            os.truncate(path, content.rfind(b"\n") + 1)
    finally:
        lock.release()


def _with_installed_driver(url: str) -> str:
    """Name the driver in a PostgreSQL URL that names none. SQLAlchemy 2.0 would take psycopg2, and 2.1 psycopg 3."""
    scheme, _, rest = url.partition("://")
    if scheme not in ("postgresql", "postgres"):
        return url
    installed = (driver for driver in ("psycopg", "psycopg2") if find_spec(driver) is not None)
    return f"postgresql+{next(installed, 'psycopg')}://{rest}"


def _database(url: str) -> BaseStorage:
    if url.partition("?")[0].count("@") > 1:
        # Part of the password would be taken for the host, and shown as that.
        raise InputError("The database URL has two @ signs. Write one in a password as %40.")
    for attempt in range(_CONNECT_ATTEMPTS):
        try:
            return RDBStorage(_with_installed_driver(url))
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
