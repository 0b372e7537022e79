"""Reloading of the config file."""

from contextlib import closing
from unittest.mock import Mock

import pytest
import yaml

from daemon.database.node_database import NodeDatabase
from daemon.services.config_reloader import ConfigReloader
from daemon.services.context import NodeContext
from daemon.workflows.registry import load_node_config
from tests.support.config import create_config_values


@pytest.fixture
def config_path(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(create_config_values(tps_port=1)))
    return path


@pytest.fixture
def context(config_path):
    config = load_node_config(config_path)
    with closing(NodeDatabase(config.node.data_directory, create=True)) as database:
        yield NodeContext(config, database)


def test_an_unchanged_file_is_reloaded_only_on_request(context, config_path):
    on_reload = Mock()
    reloader = ConfigReloader(context, config_path, on_reload)
    reloader.reload_if_changed()
    on_reload.assert_not_called()
    reloader.request_reload()
    reloader.reload_if_changed()
    reloader.reload_if_changed()
    on_reload.assert_called_once()
    assert reloader.problem is None


def test_settings_that_need_a_restart_keep_their_values_and_are_reported_by_config_key(context, config_path):
    original_config = context.config
    reloader = ConfigReloader(context, config_path, Mock())
    values = yaml.safe_load(config_path.read_text())
    values["node"] |= {"data_dir": "other", "max_object_mb": 7}
    values["workers"] = {"count": 9}
    config_path.write_text(yaml.safe_dump(values))
    reloader.reload_if_changed()
    assert context.config.node.max_object_mb == 7
    assert context.config.node.data_directory == original_config.node.data_directory
    assert context.config.workers == original_config.workers
    assert reloader.problem == "a restart is needed for node.data_dir, workers"


def test_an_invalid_file_raises_an_alert_and_leaves_the_config_in_use(context, config_path):
    original_config = context.config
    reloader = ConfigReloader(context, config_path, Mock())
    config_path.write_text("routes: 3")
    reloader.reload_if_changed()
    assert context.config is original_config
    assert "the config file is invalid" in reloader.problem
    assert [entry.event for entry in context.database.audit.list_pending_alerts()] == ["bad config"]
