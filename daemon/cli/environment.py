"""The config, database and user that a command runs with."""

import getpass
import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from daemon.cli.output import EXIT_USAGE, exit_with_error

if TYPE_CHECKING:
    from daemon.config.schema import Config
    from daemon.database.node_database import NodeDatabase


def load_config_or_exit(path: Path) -> Config:
    """Load the config file, or print its errors and end the command with a usage error."""
    from daemon.config.loading import ConfigError
    from daemon.workflows.registry import load_node_config

    try:
        return load_node_config(path)
    except ConfigError as error:
        exit_with_error(error, EXIT_USAGE)


def get_system_user() -> str:
    """Return the name for the audit trail: under sudo, that of the invoking user."""
    return os.environ.get("SUDO_USER") or getpass.getuser()


@contextmanager
def open_database(config: Config, *, create: bool = False) -> Iterator[NodeDatabase]:
    """Open the node's database. A database error or an invalid action in the block ends the command."""
    from daemon.database.node_database import NodeDatabase
    from daemon.domain.errors import NodeStateError
    from daemon.system.errors import DependencyError

    logging.disable()  # audit events are also logged, which a command must not print
    try:
        database = NodeDatabase(config.node.data_directory, config.node.image_directory, create=create)
        with closing(database):
            yield database
    except (NodeStateError, DependencyError) as error:
        exit_with_error(error)
