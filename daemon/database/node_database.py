"""The data directory of a node: its database, its repositories and its image directories."""

from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path

from filelock import FileLock, Timeout

from daemon.database.audit import AuditLog
from daemon.database.cases import CaseRepository
from daemon.database.commissionings import CommissioningRepository
from daemon.database.config_names import ConfigNameRepository
from daemon.database.conflicts import ConflictRecorder
from daemon.database.connection import Connection
from daemon.database.directories import DirectoryRegistry, find_stored_data
from daemon.database.match_queue import MatchQueue
from daemon.database.migrations import MIGRATIONS
from daemon.database.outbox import Outbox
from daemon.database.pairings import PairingRepository
from daemon.database.series import SeriesRepository
from daemon.database.spool import Spool
from daemon.database.transfers import TransferRepository
from daemon.database.users import UserRepository
from daemon.domain.errors import DatabaseOpenError
from daemon.system.clock import Clock
from daemon.system.filesystem import is_present

# Long enough for a command that holds the lock while it migrates.
_NODE_LOCK_TIMEOUT_SECONDS = 2.0
_CURRENT_FORMAT = len(MIGRATIONS)
_FIRST_FORMAT_WITH_DIRECTORY_REGISTRY = 3


class NodeDatabase:
    """Opens and migrates the database. Raises `DatabaseOpenError` or `DependencyError` if that fails.

    With `create`, missing directories and a missing database are created. With `exclusive`, the node lock is held
    until `close`, so that only one node runs on the data directory.
    """

    def __init__(
        self,
        data_directory: Path,
        image_directory: Path | None = None,
        *,
        create: bool = False,
        exclusive: bool = False,
    ) -> None:
        self.data_directory = data_directory
        self.image_directory = image_directory or data_directory
        self.spool_directory = self.image_directory / "spool"
        self.results_directory = self.image_directory / "results"
        self.cache_directory = self.image_directory / "cache"
        self.path = data_directory / "ledger.sqlite"
        self._node_lock = FileLock(data_directory / "node.lock", _NODE_LOCK_TIMEOUT_SECONDS, thread_local=False)
        with ExitStack() as resources:
            try:
                self._prepare_directories(create)
                if exclusive:
                    resources.enter_context(self._node_lock)
                self.connection = resources.enter_context(closing(Connection(self.path)))
                self.directories = DirectoryRegistry(self.connection, self.spool_directory, self.results_directory)
                self._migrate_schema(create)
            except Timeout:
                raise DatabaseOpenError(f"another node is running on {data_directory}") from None
            except OSError as error:
                failed_path = error.filename or data_directory
                raise DatabaseOpenError(f"{failed_path} cannot be used: {error.strerror}") from error
            self.clock = Clock(self._get_newest_timestamp())
            self.connection.clock = self.clock
            self._resources = resources.pop_all()
        self.audit = AuditLog(self.connection)
        self.series = SeriesRepository(self.connection, self.directories)
        self.match_queue = MatchQueue(self.connection)
        self.cases = CaseRepository(self.connection, self.audit)
        self.pairings = PairingRepository(self.connection)
        self.transfers = TransferRepository(self.connection)
        self.config_names = ConfigNameRepository(self.connection)
        conflicts = ConflictRecorder(self.audit, self.series, self.cases, self.pairings, self.match_queue)
        self.spool = Spool(
            self.connection,
            self.audit,
            self.directories,
            self.series,
            self.match_queue,
            self.transfers,
            conflicts,
            self.spool_directory,
        )
        self.outbox = Outbox(self.connection, self.audit, self.cases, self.results_directory)
        self.users = UserRepository(self.connection, self.audit)
        self.commissionings = CommissioningRepository(self.connection, self.audit)

    def _require_new_installation(self, create: bool) -> None:
        """Refuse to create a database beside stored data, whose cases and queues it would not know."""
        if stored_directory := find_stored_data(self.spool_directory, self.results_directory):
            raise DatabaseOpenError(
                f"the database {self.path} is missing or empty, but {stored_directory.parent} holds data of a node. "
                "Restore the database, or move spool and results away to start without them. Nothing was deleted."
            )
        if not create:
            raise DatabaseOpenError(f"there is no database in {self.data_directory}; the node has not run there yet")

    def _prepare_directories(self, create: bool) -> None:
        if not is_present(self.path) or self.path.stat().st_size == 0:
            self._require_new_installation(create)
        elif create and not is_present(self.spool_directory):
            raise DatabaseOpenError(
                f"{self.spool_directory} is missing; mount it, or move the spool and results of this database there"
            )
        if create:
            image_subdirectories = (self.spool_directory, self.results_directory, self.cache_directory)
            for directory in (self.data_directory, self.image_directory, *image_subdirectories):
                directory.mkdir(parents=True, exist_ok=True)
                directory.chmod(0o700)

    def _get_format(self) -> int:
        return self.connection.fetch_value("PRAGMA user_version")

    def _get_newest_timestamp(self) -> float:
        rows = self.connection.execute(
            """SELECT max(last_received) AS timestamp FROM series
               UNION ALL SELECT max(max(updated, cleaned_at)) FROM cases"""
        )
        return max(row["timestamp"] or 0 for row in rows)

    def _apply_migrations(self) -> None:
        # The format is read again, since another process may have migrated before the lock was acquired.
        for target_format in range(self._get_format() + 1, _CURRENT_FORMAT + 1):
            for statement in MIGRATIONS[target_format - 1].split(";"):
                self.connection.execute(statement)
            if target_format == _FIRST_FORMAT_WITH_DIRECTORY_REGISTRY:
                self.directories.register_existing()
            self.connection.execute(f"PRAGMA user_version = {target_format}")

    def _migrate_schema(self, create: bool) -> None:
        """Migrate under the node lock, so that the schema never changes while an older node is running."""
        stored_format = self._get_format()
        if stored_format > _CURRENT_FORMAT:
            raise DatabaseOpenError(
                f"{self.path} has format {stored_format}, from a newer regfuse; "
                f"this version reads formats up to {_CURRENT_FORMAT}"
            )
        if stored_format == _CURRENT_FORMAT:
            return
        if stored_format == 0:
            self._require_new_installation(create)
        try:
            with self._node_lock, self.transaction():
                self._apply_migrations()
        except Timeout:
            raise DatabaseOpenError(
                f"an older node is running on {self.path}, which has format {stored_format}; "
                f"restart the node with this version, which migrates the database to format {_CURRENT_FORMAT}"
            ) from None

    def transaction(self, timeout_seconds: float | None = None) -> AbstractContextManager[None]:
        """Make the repository calls of a block atomic. A nested transaction joins the outer one."""
        return self.connection.transaction(timeout_seconds)

    def close(self) -> None:
        """Close the connection and release the node lock."""
        self._resources.close()
