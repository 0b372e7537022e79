"""bootstrap.py on a stub project without dependencies, with the real venv and pip and no package index."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.requirements import REPOSITORY_ROOT

PYTHON = os.path.realpath(sys.executable)
PYTHON_NAME = "python" + (REPOSITORY_ROOT / ".python-version").read_text().strip()

STUB_PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""

# Both entry points print their name and arguments, and exit with status 7.
STUB_BACKEND = r"""
import zipfile

FILES = {
    "stub.py": "import os, sys\ndef main():\n    print(os.path.basename(sys.argv[0]), *sys.argv[1:])\n    return 7",
    "stub-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: stub\nVersion: 1\nProvides-Extra: test",
    "stub-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    "stub-1.dist-info/entry_points.txt": "[console_scripts]\nregfuse = stub:main\npytest = stub:main",
    "stub-1.dist-info/RECORD": "",
}

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    with zipfile.ZipFile(f"{wheel_directory}/stub-1-py3-none-any.whl", "w") as wheel:
        for name, text in FILES.items():
            wheel.writestr(name, text)
    return "stub-1-py3-none-any.whl"
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Create the stub project, and an environment in which PATH holds only the empty directory `tmp_path/bin`."""
    directory = tmp_path / "project"
    directory.mkdir()
    for name in ("bootstrap.py", ".python-version"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    (directory / "pyproject.toml").write_text(STUB_PYPROJECT)
    (directory / "backend.py").write_text(STUB_BACKEND)
    (directory / "constraints.txt").touch()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "pyenv"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    return directory


@pytest.fixture
def bootstrap(project, tmp_path, monkeypatch):
    """Import the project's bootstrap.py as if the running interpreter had an unsupported version."""
    specification = importlib.util.spec_from_file_location("bootstrap", project / "bootstrap.py")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    monkeypatch.setattr(sys, "executable", str(write_script(tmp_path / "python3", "exit 1")))
    return module


def write_script(path, body):
    """Write an executable shell script and return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def run_bootstrap(project, *arguments):
    """Run the project's bootstrap.py from outside the project directory."""
    command = [PYTHON, project / "bootstrap.py", *arguments]
    return subprocess.run(command, cwd=project.parent, capture_output=True, text=True, timeout=120)


def test_pip_runs_only_when_the_requirements_change(project):
    installation = run_bootstrap(project, "install")
    assert installation.returncode == 0, installation.stderr
    assert f"Creating {project / '.venv'}" in installation.stderr

    for command, expected in {"demo": "regfuse demo -x\n", "test": "pytest -x\n"}.items():
        result = run_bootstrap(project, command, "-x")
        assert result.returncode == 7
        assert result.stdout == expected
        assert result.stderr == ""

    (project / "constraints.txt").write_text("stub==2")
    for _ in range(2):
        conflict = run_bootstrap(project, "demo")
        assert conflict.returncode == 1
        assert conflict.stderr.startswith("Installing the dependencies")
        assert "pip exited with status 1\n" in conflict.stderr
        assert conflict.stderr.endswith("g++ is not on PATH.\n")


def test_an_environment_with_a_missing_interpreter_is_replaced(project):
    write_script(project / ".venv/bin/pip", "").write_text("#!/missing/python")
    stale_file = write_script(project / ".venv/bin/stale", "")
    result = run_bootstrap(project, "demo")
    assert result.returncode == 7, result.stderr
    assert f"Replacing {project / '.venv'}" in result.stderr
    assert not stale_file.exists()


@pytest.mark.parametrize(
    ("location", "version", "entry_points", "expected"),
    [
        ("project", "3.14", ["regfuse", "pytest"], True),
        ("project", "3.15", ["regfuse", "pytest"], False),
        ("copied_from", "3.14", ["regfuse", "pytest"], False),
        ("project", "3.14", ["pytest"], False),
    ],
)
def test_environment_usability(bootstrap, project, tmp_path, location, version, entry_points, expected):
    write_script(project / ".venv/bin/pip", f"echo 'pip 26 from {tmp_path / location}/.venv/lib (python {version})'")
    for name in entry_points:
        write_script(project / ".venv/bin" / name, "")
    assert bootstrap.is_environment_usable() == expected


@pytest.mark.parametrize("directory", ["second_bin", "pyenv/versions/3.14.0/bin"])
@pytest.mark.parametrize("shim_body", ["exit 127", "exec /bin/sleep 60"])
def test_a_failing_or_hanging_shim_is_skipped(bootstrap, tmp_path, monkeypatch, directory, shim_body):
    monkeypatch.setattr(bootstrap, "PROBE_TIMEOUT_SECONDS", 3)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{tmp_path / 'second_bin'}")
    write_script(tmp_path / "bin" / PYTHON_NAME, shim_body)
    write_script(tmp_path / directory / PYTHON_NAME, f'exec "{PYTHON}" "$@"')
    assert bootstrap.find_python() == PYTHON


def test_uv_provides_python_when_none_is_installed(bootstrap, tmp_path):
    write_script(tmp_path / "bin/uv", f'while [ "$1" != python ]; do shift; done; shift; exec "{PYTHON}" "$@"')
    assert bootstrap.find_python() == PYTHON


def test_a_uv_timeout_is_reported(bootstrap, tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap, "SETUP_TIMEOUT_SECONDS", 0.2)
    write_script(tmp_path / "bin/uv", "exec /bin/sleep 60")
    with pytest.raises(SystemExit, match=r"uv exceeded its timeout of 0\.2 s"):
        bootstrap.find_python()


@pytest.mark.parametrize("has_uv", [False, True])
def test_a_missing_python_gives_one_message_and_keeps_the_environment(project, tmp_path, has_uv):
    (project / ".python-version").write_text("3.99\n")
    existing_file = write_script(project / ".venv/bin/python", "")
    if has_uv:
        write_script(tmp_path / "bin/uv", "echo download failed >&2; exit 2")
    result = run_bootstrap(project, "demo")
    assert result.returncode == 1
    assert result.stderr.count("regfuse requires Python 3.99") == 1
    assert "uv python install 3.99" in result.stderr
    assert ("download failed" in result.stderr) == has_uv
    assert "Traceback" not in result.stderr
    assert existing_file.exists()


@pytest.mark.parametrize("arguments", [[], ["unknown"]])
def test_an_invalid_command_prints_the_usage(project, arguments):
    result = run_bootstrap(project, *arguments)
    assert result.returncode == 1
    assert "usage: python3 bootstrap.py" in result.stderr
    assert not (project / ".venv").exists()
