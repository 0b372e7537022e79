"""The registry of spool and result directories. The node deletes no directory that is not registered here."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from daemon.database.connection import Connection
from daemon.domain.job import PROGRESS_FILE, QUALITY_FILE
from daemon.system.errors import DependencyError
from daemon.system.filesystem import delete_directory, is_present
from daemon.system.hashing import compute_fingerprint

INCOMING_SUFFIX = ".incoming"
_SERIES_DIRECTORY = re.compile(r"[0-9a-f]{32}")
_RESULT_DIRECTORY = re.compile(r"\d+-[0-9a-f]{8}")  # starts with the case ID
_RESULT_MARKER_FILES = (QUALITY_FILE, PROGRESS_FILE)
_TEMPORARY_FILE = re.compile(r"[0-9a-f]{32}\.incoming|[a-z-]+-[0-9a-f]{32}\.prepared(\.[0-9a-f]{8})?")
# A worker can write to a result directory after its deletion, so the row is kept until it is this old.
_RESULT_ROW_SECONDS = 86400
_IS_UNREFERENCED = """
    NOT EXISTS (SELECT 1 FROM series WHERE uid = directories.series_uid)
    AND NOT EXISTS (SELECT 1 FROM cases WHERE id = directories.case_id AND NOT cleaned
                    AND folder = name)
    AND NOT EXISTS (SELECT 1 FROM cases WHERE state IN ('queued', 'running', 'held', 'failed') AND cleaned = 0
                    AND outcome ISNULL AND reviewed_folder = name)"""


def _iter_entries(directory: Path, name_pattern: re.Pattern[str]) -> Iterator[Path]:
    with suppress(FileNotFoundError):
        yield from (path for path in directory.iterdir() if name_pattern.fullmatch(path.name))


def _iter_result_directories(results_directory: Path) -> Iterator[Path]:
    for path in _iter_entries(results_directory, _RESULT_DIRECTORY):
        if path.is_dir() and any(is_present(path / name) for name in _RESULT_MARKER_FILES):
            yield path


def find_stored_data(spool_directory: Path, results_directory: Path) -> Path | None:
    """Return a directory that has the layout of a stored series or result, if there is one."""
    for path in _iter_entries(spool_directory, _SERIES_DIRECTORY):
        if any(path.glob("*.dcm")):
            return path
    return next(_iter_result_directories(results_directory), None)


def delete_temporary_files(directory: Path, cutoff_time: float = math.inf) -> None:
    """Delete the partly received instances and cached series in `directory` last modified before `cutoff_time`."""
    for path in _iter_entries(directory, _TEMPORARY_FILE):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < cutoff_time:
                path.unlink()


class DirectoryRegistry:
    """A directory is registered before it is created, and deleted after the removal of its last reference is committed.

    A crash at any point therefore leaves neither a row without its files nor files that are never deleted.
    """

    def __init__(self, connection: Connection, spool_directory: Path, results_directory: Path) -> None:
        self._connection = connection
        self._spool_directory = spool_directory
        self._results_directory = results_directory

    def get_series_directory(self, series_uid: str) -> Path:
        """Return the directory of a series. Its name is a hash, since a UID is received text and unsafe in a path."""
        return self._spool_directory / compute_fingerprint([series_uid])

    def get_instance_path(self, series_uid: str, digest: str) -> Path:
        """Return the path of a stored instance."""
        return self.get_series_directory(series_uid) / f"{digest}.dcm"

    def _register_directory(self, name: str, *, series_uid: str | None = None, case_id: int | None = None) -> None:
        values = {"name": name, "series_uid": series_uid, "case_id": case_id, "registered": time.time()}
        self._connection.insert_row("directories", values, on_conflict="IGNORE")

    def register_series(self, series_uid: str) -> None:
        """Register the spool directory of a series."""
        self._register_directory(self.get_series_directory(series_uid).name, series_uid=series_uid)

    def register_result(self, name: str, case_id: int) -> None:
        """Register the result directory of one computation of a case."""
        self._register_directory(name, case_id=case_id)

    def register_existing(self) -> None:
        """Register the directories of a database that was written before format 3."""
        for row in self._connection.execute("SELECT uid FROM series"):
            self.register_series(row["uid"])
        case_rows = self._connection.execute("SELECT id, folder, reviewed_folder FROM cases")
        for row in case_rows:
            for name in (row["folder"], row["reviewed_folder"]):
                if name:
                    self.register_result(name, row["id"])
        case_ids = {row["id"] for row in case_rows}
        for path in _iter_result_directories(self._results_directory):  # those of earlier computations
            case_id = int(path.name.partition("-")[0])
            if case_id in case_ids:
                self.register_result(path.name, case_id)

    def _delete_if_unreferenced(self, name: str) -> None:
        """Delete under the write lock, so that a series cannot be stored again while its directory is deleted."""
        with self._connection.transaction():
            query = f"SELECT series_uid, registered FROM directories WHERE name = ? AND {_IS_UNREFERENCED}"
            for row in self._connection.execute(query, name):
                is_series = bool(row["series_uid"])
                parent_directory = self._spool_directory if is_series else self._results_directory
                delete_directory(parent_directory / name)
                if is_series or row["registered"] < time.time() - _RESULT_ROW_SECONDS:
                    self._connection.execute("DELETE FROM directories WHERE name = ?", name)

    def delete_unreferenced(self, case_id: int | None = None, on_progress: Callable[[], None] = lambda: None) -> None:
        """Delete the directories that no series or case refers to, or only those of one case.

        Must be called outside a transaction. Raises `DependencyError`, after trying all, if one cannot be deleted.
        """
        failures = []
        query = f"SELECT name FROM directories WHERE (?1 ISNULL OR case_id = ?1) AND {_IS_UNREFERENCED}"
        for row in self._connection.execute(query, case_id):
            on_progress()
            try:
                self._delete_if_unreferenced(row["name"])
            except OSError as error:
                failures.append(f"{row['name']} ({error.strerror})")
        if failures:
            raise DependencyError(f"{len(failures)} directories could not be deleted, the first being {failures[0]}")
