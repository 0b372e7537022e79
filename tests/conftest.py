"""Fixtures for all tests, the `integration` marker and the order of test files."""

import os

# Must be set before OpenMP is loaded: spinning threads would starve the other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

from pathlib import Path

import pytest

from dicom_io.writers.phantom import write_head_phantom
from tests.support.phantoms import QUICK_PHANTOM
from tests.support.series_factory import SeriesFactory

_INTEGRATION_DIRECTORIES = (Path(__file__).with_name("integration"), Path(__file__).with_name("upgrade"))


def _is_in_integration_directory(path):
    return any(path.is_relative_to(directory) for directory in _INTEGRATION_DIRECTORIES)


def _move_slow_files_to_front(items):
    """Start the slow files first, so that the xdist workers finish together. The stable sort preserves the shuffle."""
    slow_paths = {item.path for item in items if item.get_closest_marker("integration")}
    items.sort(key=lambda item: (_is_in_integration_directory(item.path), item.path in slow_paths), reverse=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Mark the integration tests before `-m` deselects tests, and order the files after pytest-randomly."""
    for item in items:
        if _is_in_integration_directory(item.path):
            item.add_marker(pytest.mark.integration)
    result = yield
    _move_slow_files_to_front(items)
    return result


@pytest.fixture(scope="session")
def phantom_directory(tmp_path_factory):
    """A read-only directory with the CT, the T2 image and the structure sets of QUICK_PHANTOM."""
    directory = tmp_path_factory.mktemp("patient")
    write_head_phantom(QUICK_PHANTOM, directory, ["T2"])
    return directory


@pytest.fixture
def series_factory(tmp_path):
    """A SeriesFactory for the patient P1."""
    return SeriesFactory(tmp_path / "series")
