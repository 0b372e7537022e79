"""The SQLite connection and its transactions."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from daemon.system.clock import Clock
from daemon.system.errors import DependencyError

LOCK_TIMEOUT_SECONDS = 15.0
# SQLite waits for another process with the thread lock held, so it waits briefly and the statement is repeated.
_BUSY_TIMEOUT_SECONDS = 0.02
_BUSY_RETRY_SECONDS = 0.01
_PRIMARY_RESULT_CODE_MASK = 0xFF
_UNAVAILABLE_CODES = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_READONLY,
)


class Connection:
    """One connection, shared by the threads of a process. Other processes open their own.

    Every method raises `DependencyError` if the file is locked, damaged or cannot be written.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.clock = Clock()
        # Called before each statement. It may raise, to keep a thread that was replaced from writing.
        self.before_statement: Callable[[], None] = lambda: None
        self._lock = threading.RLock()
        try:
            self._sqlite = sqlite3.connect(
                path, timeout=_BUSY_TIMEOUT_SECONDS, autocommit=True, check_same_thread=False
            )
        except sqlite3.Error as error:
            raise DependencyError(f"the database {path} cannot be opened: {error}") from error
        self._sqlite.row_factory = sqlite3.Row
        try:
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
                self.execute(f"PRAGMA {pragma}")
        except DependencyError:
            self.close()
            raise

    def _execute_and_lock(
        self, statement: str, parameters: tuple[Any, ...], timeout_seconds: float
    ) -> list[sqlite3.Row]:
        """Execute `statement` and return with the thread lock held.

        The lock is released between attempts, so other threads can read while another process writes.
        """
        deadline = time.monotonic() + timeout_seconds
        while True:
            self._lock.acquire()
            try:
                self.before_statement()
                return self._sqlite.execute(statement, parameters).fetchall()
            except BaseException as error:
                self._lock.release()
                primary_code = getattr(error, "sqlite_errorcode", 0) & _PRIMARY_RESULT_CODE_MASK
                if primary_code in _UNAVAILABLE_CODES:
                    raise DependencyError(f"the database {self.path} cannot be used: {error}") from error
                if primary_code != sqlite3.SQLITE_BUSY:
                    raise
            if time.monotonic() > deadline:
                raise DependencyError(
                    f"another process has held the lock of the database {self.path} for over {timeout_seconds:g} s"
                )
            time.sleep(_BUSY_RETRY_SECONDS)

    def execute(self, statement: str, *parameters: Any) -> list[sqlite3.Row]:
        """Execute `statement` and return all rows. Outside a transaction, the change is on disk on return."""
        rows = self._execute_and_lock(statement, parameters, LOCK_TIMEOUT_SECONDS)
        self._lock.release()
        return rows

    def fetch_value(self, statement: str, *parameters: Any) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = self.execute(statement, *parameters)
        return rows[0][0] if rows else None

    def insert_row(
        self, table: str, values: Mapping[str, Any], *, on_conflict: Literal["IGNORE", "REPLACE"] | None = None
    ) -> None:
        """Insert `values`, which are keyed by column name. By default the table's own conflict clauses apply."""
        command = f"INSERT OR {on_conflict}" if on_conflict else "INSERT"
        columns = ", ".join(values)
        placeholders = ", ".join("?" for _ in values)
        self.execute(f"{command} INTO {table} ({columns}) VALUES ({placeholders})", *values.values())

    def execute_without_fsync(self, statement: str, *parameters: Any) -> None:
        """Execute a change that survives a crash of the process, but may be lost in a power failure."""
        with self._lock:
            self.execute("PRAGMA synchronous = NORMAL")
            try:
                self.execute(statement, *parameters)
            finally:
                self._sqlite.execute("PRAGMA synchronous = FULL")

    @contextmanager
    def transaction(self, timeout_seconds: float | None = None) -> Iterator[None]:
        """Run the block atomically under the write lock. A nested transaction joins the outer one."""
        with self._lock:
            is_nested = self._sqlite.in_transaction
        if is_nested:
            yield
            return
        self._execute_and_lock("BEGIN IMMEDIATE", (), timeout_seconds or LOCK_TIMEOUT_SECONDS)
        try:
            yield
            self.execute("COMMIT")
        finally:
            try:
                if self._sqlite.in_transaction:
                    self._sqlite.execute("ROLLBACK")
            finally:
                self._lock.release()

    def truncate_log(self) -> None:
        """Empty the write-ahead log, which holds copies of deleted rows."""
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while self.execute("PRAGMA wal_checkpoint(TRUNCATE)")[0]["busy"]:
            if time.monotonic() > deadline:
                raise DependencyError(f"another process is using {self.path}, so its write-ahead log was not emptied")

    def close(self) -> None:
        """Close the connection once no other thread is using it."""
        with self._lock:
            self._sqlite.close()
