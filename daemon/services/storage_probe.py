"""Checks of whether the disks and the database can accept an instance."""

import os
import shutil

from daemon.services.context import NodeContext
from daemon.system.errors import DependencyError
from daemon.system.filesystem import is_present

LOCK_PROBE_SECONDS = 3.0


def get_disk_reserve_problem(context: NodeContext, additional_bytes: int = 0) -> str | None:
    """Return a message if less than the reserve would be free after `additional_bytes` are written."""
    reserve_gb = context.config.node.disk_reserve_gb
    if shutil.disk_usage(context.database.image_directory).free - additional_bytes < reserve_gb * 1e9:
        return f"free disk space is below node.disk_reserve_gb ({reserve_gb:g} GB)"
    return None


def check_storage(context: NodeContext) -> None:
    """Raise `DependencyError` if an instance could not be stored now."""
    database = context.database
    try:
        for path in (database.path, database.spool_directory, database.results_directory, database.cache_directory):
            if not is_present(path) or not os.access(path, os.W_OK):
                raise DependencyError(f"{path} is missing or cannot be written")
        if problem := get_disk_reserve_problem(context):
            raise DependencyError(problem)
        if not shutil.disk_usage(database.data_directory).free:
            raise DependencyError(f"the disk of {database.data_directory} is full")
    except OSError as error:
        raise DependencyError(f"{error.filename} cannot be accessed: {error.strerror}") from None
    with database.transaction(LOCK_PROBE_SECONDS):
        pass
