"""Optional programs and data. A test that lacks one is skipped, or fails when CI=true."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
# Not PATH: pynetdicom installs scripts with the names of DCMTK's programs into the virtual environment.
_PROGRAM_DIRECTORIES = ("/usr/bin", "/usr/sbin", "/usr/local/bin", "/opt/homebrew/bin")


def skip_if_missing(description):
    """Skip the current test because `description` is not installed; fail it when CI=true."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"requires {description}")
    pytest.skip(f"requires {description}")


def find_program(name):
    """Return the path of a system program, or skip the test."""
    path = shutil.which(name, path=os.pathsep.join(_PROGRAM_DIRECTORIES))
    if path is None:
        skip_if_missing(name)
    return path


def find_public_data(name):
    """Return the directory of a public DICOM data set, or skip the test."""
    directory = REPOSITORY_ROOT.parent / "shared" / "data" / "dicom" / name
    if not directory.exists():
        skip_if_missing(f"the public data set in ../shared/data/dicom/{name}")
    return directory
