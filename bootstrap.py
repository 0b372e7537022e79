"""Set up .venv with the Python version in .python-version, then run the demo or the tests.

usage: python3 bootstrap.py demo [DEMO ARGUMENTS] | test [PYTEST ARGUMENTS] | install

`test` runs all tests; `test -m "not integration"` runs only the unit tests.
"""

# This file runs on the system's Python, so it uses only the standard library of Python 3.9.

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
COMMANDS = {"demo": ["regfuse", "demo"], "test": ["pytest"], "install": []}
PROBE_TIMEOUT_SECONDS = 30
SETUP_TIMEOUT_SECONDS = 300
INSTALL_TIMEOUT_SECONDS = 3600

# Debian packages ensurepip separately, and TensorFlow has no free-threaded build (ABI flag "t").
PRINT_INTERPRETER_PATH = f"""import ensurepip, os, sys
if "%d.%d" % sys.version_info[:2] + sys.abiflags != "{PYTHON_VERSION}": sys.exit("Found Python " + sys.version)
print(os.path.realpath(sys.executable))"""

MISSING_PYTHON_MESSAGE = f"""regfuse requires Python {PYTHON_VERSION} with the venv and ensurepip modules.
No such interpreter was found, and uv could not provide one:
{{error}}
Install it in one of these ways, then repeat the command (see docs/installation.md):
    uv python install {PYTHON_VERSION}
    pyenv install {PYTHON_VERSION}
    sudo apt-get install python{PYTHON_VERSION}-venv    # where the distribution has this package"""


class CommandError(Exception):
    """A subprocess could not start, exceeded its timeout or exited with a nonzero status."""


def run_command(command: list, timeout_seconds: float, capture_output: bool = True) -> str:
    """Run `command` in the project's root directory and return its captured standard output."""
    try:
        result = subprocess.run(command, cwd=ROOT, timeout=timeout_seconds, capture_output=capture_output, text=True)
    except subprocess.TimeoutExpired:
        raise CommandError(f"{command[0]} exceeded its timeout of {timeout_seconds} s") from None
    except OSError as error:
        raise CommandError(f"{command[0]} could not start: {error.strerror}") from None
    if result.returncode:
        raise CommandError(f"{command[0]} exited with status {result.returncode}\n{result.stderr or ''}".strip())
    return (result.stdout or "").strip()


def report_progress(message: str) -> None:
    """Print `message` to standard error, which keeps standard output for the command."""
    print(message, file=sys.stderr, flush=True)


def list_python_candidates() -> Iterator[Path]:
    """Yield every match on PATH, not only the first: a pyenv shim exists even if its version is not selected."""
    name = f"python{PYTHON_VERSION}"
    yield Path(sys.executable)
    yield from (Path(directory, name) for directory in os.get_exec_path())
    yield from Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob(f"versions/*/bin/{name}")


def find_python() -> str:
    """Return the path of an installed interpreter of PYTHON_VERSION, or of one that uv downloads."""
    for candidate in list_python_candidates():
        try:
            return run_command([candidate, "-c", PRINT_INTERPRETER_PATH], PROBE_TIMEOUT_SECONDS)
        except CommandError:
            continue
    report_progress(f"Getting Python {PYTHON_VERSION} with uv (timeout {SETUP_TIMEOUT_SECONDS} s)")
    with TemporaryDirectory() as uv_directory:
        try:
            if not (uv := shutil.which("uv")):
                pip_options = ["--quiet", "--only-binary=:all:", "--target", uv_directory]
                run_command([sys.executable, "-m", "pip", "install", *pip_options, "uv"], SETUP_TIMEOUT_SECONDS)
                uv = f"{uv_directory}/bin/uv"
            uv_run = [uv, "run", "--quiet", "--isolated", "--no-project", "--managed-python", "-p", PYTHON_VERSION]
            return run_command([*uv_run, "python", "-c", PRINT_INTERPRETER_PATH], SETUP_TIMEOUT_SECONDS)
        except CommandError as error:
            sys.exit(MISSING_PYTHON_MESSAGE.format(error=error))


def is_environment_usable() -> bool:
    """Check that .venv runs, has PYTHON_VERSION and the entry points, and was not moved or copied."""
    try:
        pip_version = run_command([ENVIRONMENT / "bin/pip", "--version"], PROBE_TIMEOUT_SECONDS)
    except CommandError:
        return False
    has_entry_points = all((ENVIRONMENT / "bin" / name).exists() for name in ("regfuse", "pytest"))
    return has_entry_points and f" {ENVIRONMENT}/" in pip_version and f"(python {PYTHON_VERSION})" in pip_version


def install_environment() -> None:
    """Create or replace .venv if it is unusable, and run pip if the requirements changed."""
    if not is_environment_usable():
        python = find_python()
        report_progress(f"{'Replacing' if ENVIRONMENT.exists() else 'Creating'} {ENVIRONMENT} with {python}")
        run_command([python, "-m", "venv", "--clear", ENVIRONMENT], SETUP_TIMEOUT_SECONDS)
    requirements = (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes()
    stamp_file = ENVIRONMENT / "installed"
    if stamp_file.exists() and stamp_file.read_bytes() == requirements:
        return
    stamp_file.unlink(missing_ok=True)
    report_progress(f"Installing the dependencies, which takes a few minutes (timeout {INSTALL_TIMEOUT_SECONDS} s)")
    pip_install = [ENVIRONMENT / "bin/pip", "install", "--constraint", "constraints.txt", "--editable", ".[test]"]
    run_command(pip_install, INSTALL_TIMEOUT_SECONDS, capture_output=False)
    stamp_file.write_bytes(requirements)


def main(arguments: list[str]) -> None:
    """Install the environment, then replace this process with the requested command."""
    if not arguments or arguments[0] not in COMMANDS:
        sys.exit(__doc__)
    try:
        install_environment()
    except CommandError as error:
        hint = "" if shutil.which("g++") else "\nThe dependency pyjpegls needs a C++ compiler, and g++ is not on PATH."
        sys.exit(f"Could not set up {ENVIRONMENT}: {error}{hint}")
    if command := COMMANDS[arguments[0]]:
        program = str(ENVIRONMENT / "bin" / command[0])
        os.chdir(ROOT)
        os.execv(program, [program, *command[1:], *arguments[1:]])


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
