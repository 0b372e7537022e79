"""The demo, the wheel, the example config and the deployment files."""

import configparser
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from daemon.workflows.registry import load_node_config
from tests.support.node_process import REGFUSE_EXECUTABLE, run_regfuse
from tests.support.requirements import REPOSITORY_ROOT, find_program
from tests.support.results import extract_pdf_text

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"
PACKAGED_SUFFIXES = (".py", ".npz", ".html", ".js", ".css")
PRINT_CACHE_HIT_COUNT = """
import numpy as np
from pipeline.core.interpolation import _gather_table_entries, apply_lookup_table
apply_lookup_table(np.ones(1), np.ones(2, np.float32), 0, 1)
print(len(_gather_table_entries.stats.cache_hits))
"""


def build_wheel(project_directory, output_directory):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", output_directory]
    return subprocess.run(command, cwd=project_directory, capture_output=True, text=True, timeout=60)


def run_systemd_analyze(*arguments, environment=None):
    command = [find_program("systemd-analyze"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)


def test_the_demo_prints_the_registration_errors_and_writes_a_report(tmp_path):
    result = run_regfuse("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    initial_error_mm, rigid_error_mm, deformable_error_mm = map(float, re.findall(r"([\d.]+) mm", result.stdout))
    assert initial_error_mm > 10
    assert 0.6 < rigid_error_mm < 2.5
    assert deformable_error_mm < 0.6
    assert "PASSED" in extract_pdf_text(tmp_path / "regfuse-demo/report.pdf")


def test_the_wheel_contains_every_module_model_and_web_asset(tmp_path):
    result = build_wheel(REPOSITORY_ROOT, tmp_path)
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged_names = set(wheel.namelist())
    for package in ("daemon", "dicom_io", "pipeline"):
        paths = [path for path in (REPOSITORY_ROOT / package).rglob("*") if path.suffix in PACKAGED_SUFFIXES]
        assert {str(path.relative_to(REPOSITORY_ROOT)) for path in paths} <= packaged_names


@pytest.mark.parametrize("is_cache_writable", [True, False])
def test_a_read_only_installation_caches_kernels_in_the_user_cache_if_that_is_writable(tmp_path, is_cache_writable):
    # File permissions do not restrict root. Instead, numba is limited to the user cache, and a file blocks its path.
    if not is_cache_writable:
        (tmp_path / "home").touch()
    environment = os.environ | {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator",
        "XDG_CACHE_HOME": str(tmp_path / "home/cache"),
    }

    def count_cache_hits():
        return int(subprocess.check_output([sys.executable, "-c", PRINT_CACHE_HIT_COUNT], env=environment))

    assert count_cache_hits() == 0
    assert count_cache_hits() == (1 if is_cache_writable else 0)


def test_the_build_rejects_an_unsupported_python_version(tmp_path):
    shutil.copytree(DEPLOY_DIRECTORY, tmp_path / "deploy")
    (tmp_path / "README.md").touch()
    pyproject = (REPOSITORY_ROOT / "pyproject.toml").read_text()
    (tmp_path / "pyproject.toml").write_text(pyproject.replace("==3.14.*", "==3.99.*"))
    result = build_wheel(tmp_path, tmp_path / "dist")
    assert result.returncode == 1
    assert f"regfuse requires Python ==3.99.*, but {sys.executable} is Python 3.14." in result.stderr


def test_the_python_version_is_consistent():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert f'requires-python = "=={version}.*"' in (REPOSITORY_ROOT / "pyproject.toml").read_text()
    assert f"FROM python:{version}-" in (DEPLOY_DIRECTORY / "Dockerfile").read_text()


@pytest.mark.parametrize("has_drop_in", [False, True])
def test_the_systemd_unit_is_valid_and_hardened(tmp_path, has_drop_in):
    unit_text = (DEPLOY_DIRECTORY / "regfuse.service").read_text()
    unit_path = tmp_path / "regfuse.service"
    unit_path.write_text(unit_text.replace("/opt/regfuse/bin/regfuse", REGFUSE_EXECUTABLE))
    (tmp_path / "regfuse.service.d").mkdir()
    if has_drop_in:
        shutil.copy(DEPLOY_DIRECTORY / "image-dir.conf", tmp_path / "regfuse.service.d")

    verification = run_systemd_analyze("verify", unit_path)
    assert verification.returncode == 0, verification.stderr
    assert "regfuse.service" not in verification.stderr
    assert run_systemd_analyze("security", "--offline=true", "--threshold=25", unit_path).returncode == 0

    # At the debug level, systemd prints the settings that it parsed.
    environment = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    parsed_settings = run_systemd_analyze("verify", unit_path, environment=environment).stdout
    for setting in ("ReadWritePaths: /srv/regfuse/images", "RequiresMountsFor: /srv/regfuse/images"):
        assert (setting in parsed_settings) == has_drop_in, setting


def test_the_systemd_unit_restarts_indefinitely_except_after_a_configuration_error(tmp_path):
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read_string((DEPLOY_DIRECTORY / "regfuse.service").read_text())
    assert unit["Unit"]["StartLimitIntervalSec"] == "0"
    assert unit["Service"]["Restart"] == "on-failure"
    assert "SuccessExitStatus" not in unit["Service"]
    assert unit["Service"]["RestartPreventExitStatus"] == "2"
    (tmp_path / "config.yaml").write_text("unknown_key: 1")
    assert run_regfuse("serve", "--config", tmp_path / "config.yaml", timeout=60).returncode == 2


def test_the_compose_configs_of_the_node_and_orthanc_are_consistent():
    config = load_node_config(DEPLOY_DIRECTORY / "config.yaml")
    orthanc_config = json.loads((DEPLOY_DIRECTORY / "orthanc.json").read_text())
    assert config.peers["pacs"].ae_title == orthanc_config["DicomAet"]
    assert config.peers["pacs"].port == orthanc_config["DicomPort"]
    assert orthanc_config["DicomModalities"]["regfuse"] == [config.node.ae_title, config.node.host, config.node.port]


def test_check_explains_the_selection_of_each_series_in_a_directory(series_factory):
    series_factory.write_series("CT")
    series_factory.write_series("T2")
    series_factory.write_series("T2", ScanningSequence="EP")
    config_path = REPOSITORY_ROOT / "config.yaml"
    result = run_regfuse("check", "--config", config_path, "--explain", series_factory.directory, "--json")
    ct_finding, t2_finding, epi_finding = (series["findings"][0] for series in json.loads(result.stdout)["series"])
    assert "the case is queued" in ct_finding
    assert "the case is queued" in t2_finding
    assert "the case is queued" not in epi_finding
    assert "echo-planar" in epi_finding
