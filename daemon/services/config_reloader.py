"""Reloading of the config file while the node runs."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from daemon.cases.renames import adopt_config
from daemon.config.loading import ConfigError
from daemon.config.schema import Config, NodeConfig
from daemon.services.context import NodeContext
from daemon.system.errors import DependencyError
from daemon.workflows.registry import load_node_config

# Attribute names of the settings that change only with a restart.
_RESTART_NODE_FIELDS = ("host", "port", "data_directory", "image_directory", "tls", "max_associations")
_RESTART_SECTIONS = ("http", "console", "workers")
# A file that changes within this time is still being written.
_WRITE_COMPLETION_SECONDS = 0.2


class _FileVersion(NamedTuple):
    modified_time_ns: int
    size_bytes: int


def _get_file_version(path: Path) -> _FileVersion | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _FileVersion(status.st_mtime_ns, status.st_size)


def _list_restart_keys(current: Config, loaded: Config) -> list[str]:
    """Return the config keys whose change needs a restart."""
    node_keys = [
        f"node.{NodeConfig.model_fields[name].alias or name}"
        for name in _RESTART_NODE_FIELDS
        if getattr(current.node, name) != getattr(loaded.node, name)
    ]
    section_keys = [name for name in _RESTART_SECTIONS if getattr(current, name) != getattr(loaded, name)]
    return node_keys + section_keys


def _merge_configs(current: Config, loaded: Config) -> Config:
    """Return `loaded` with the current values of the settings that need a restart."""
    node = loaded.node.model_copy(update={name: getattr(current.node, name) for name in _RESTART_NODE_FIELDS})
    sections = {name: getattr(current, name) for name in _RESTART_SECTIONS}
    return loaded.model_copy(update={"node": node, **sections})


class ConfigReloader:
    """Replaces the config of a node when its file changes, and then calls `on_reload`.

    `problem` says why the config in use differs from the file.
    """

    def __init__(self, context: NodeContext, path: Path, on_reload: Callable[[], None]) -> None:
        self.problem: str | None = None
        self._context = context
        self._path = path
        self._on_reload = on_reload
        self._loaded_version = _get_file_version(path)
        self._is_reload_requested = False

    def request_reload(self) -> None:
        """Reload at the next check, even if the file has not changed. Safe in a signal handler."""
        self._is_reload_requested = True

    def reload_if_changed(self) -> None:
        """Reload the file if it has changed and is completely written."""
        version = _get_file_version(self._path)
        if version == self._loaded_version and not self._is_reload_requested:
            return
        time.sleep(_WRITE_COMPLETION_SECONDS)
        if version == _get_file_version(self._path):
            self._loaded_version = version
            self._is_reload_requested = False
            try:
                self._reload_config()
            except DependencyError:
                self.request_reload()
                raise

    def _reload_config(self) -> None:
        audit = self._context.database.audit
        try:
            loaded = load_node_config(self._path)
        except ConfigError as error:
            self.problem = "the config file is invalid; the last valid config remains in use"
            audit.record_event("bad config", f"{self.problem}\n{error}", alert=True)
            return
        current = self._context.config
        restart_keys = _list_restart_keys(current, loaded)
        config = _merge_configs(current, loaded)
        adopt_config(self._context.database, config)
        self._context.config = config
        self._on_reload()
        self.problem = f"a restart is needed for {', '.join(restart_keys)}" if restart_keys else None
        audit.record_event("config reloaded", self.problem or "the new config is in use", alert=bool(restart_keys))
