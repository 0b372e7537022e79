"""Cohorts with local workers, and with a Dask scheduler and two worker processes over TLS on loopback."""

import csv
import shutil
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from pydicom import dcmread

from daemon.config.schema import WorkersConfig
from daemon.tools.mock_peers import MockTps, send_instances
from daemon.workers.errors import WorkerLostError
from daemon.workers.pool import WorkerPool
from tests.support.certificates import create_self_signed_certificate
from tests.support.config import create_config_values
from tests.support.dicom_files import copy_as_patient, list_dicom_files
from tests.support.node_process import REGFUSE_EXECUTABLE, NodeProcess, run_regfuse
from tests.support.programs import start_dask_cluster
from tests.support.results import assert_correct_results, find_by_modality
from tests.support.series_factory import SeriesFactory, create_air_volume
from tests.support.waiting import wait_until

# A spreadsheet would evaluate the first ID as a formula.
PATIENT_IDS = ("=cmd()", "B2", "C3")


@dataclass(frozen=True)
class Cluster:
    """A running Dask cluster, with a config file that uses it."""

    config_path: Path
    workers_section: dict
    worker_processes: list[subprocess.Popen]

    def read_worker_logs(self):
        return "".join(path.read_text() for path in self.config_path.parent.glob("*.log"))


@contextmanager
def start_cluster(directory):
    with start_dask_cluster(directory) as (workers_section, worker_processes):
        config_path = directory / "config.yaml"
        config_path.write_text(yaml.safe_dump(create_config_values(tps_port=1) | {"workers": workers_section}))
        yield Cluster(config_path, workers_section, worker_processes)


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def read_summary_rows(output_directory):
    return sorted(read_csv_rows(output_directory / "summary.csv"), key=lambda row: row["patient"])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A cluster that tests share, and therefore must not damage."""
    with start_cluster(tmp_path_factory.mktemp("dask")) as shared_cluster:
        yield shared_cluster


@pytest.fixture
def disposable_cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("dask")) as new_cluster:
        yield new_cluster


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory, phantom_directory):
    """The phantom under each of PATIENT_IDS, and the patient BAD, whose CT contains only air."""
    directory = tmp_path_factory.mktemp("cohort")
    paths = list_dicom_files(phantom_directory)
    datasets = [dataset for patient_id in PATIENT_IDS for dataset in copy_as_patient(paths, patient_id)]
    for index, dataset in enumerate(datasets):
        dataset.save_as(directory / f"{index}.dcm")
    factory = SeriesFactory(directory / "bad", "BAD")
    factory.write_series("CT", volume=create_air_volume())
    factory.write_series("T2")
    return directory


@pytest.fixture(scope="module")
def local_summary_rows(tmp_path_factory, cohort_directory):
    """The summary of a run with local workers that was killed after its first case and then resumed."""
    output_directory = tmp_path_factory.mktemp("local")
    arguments = ["run", cohort_directory, "--out", output_directory]
    with subprocess.Popen([REGFUSE_EXECUTABLE, *arguments], stdout=subprocess.DEVNULL) as process:
        (completion_path,) = wait_until(lambda: list(output_directory.glob("*/finished")))
        process.kill()
    result_path = list_dicom_files(completion_path.parent)[0]
    original_content = result_path.read_bytes()

    result = run_regfuse(*arguments)
    assert result.returncode == 1, result.stdout
    assert result.stdout.count("of an earlier run") == 1, result.stdout
    assert result_path.read_bytes() == original_content
    assert list(output_directory.glob(".*")) == []
    return read_summary_rows(output_directory)


def test_a_cohort_resumes_continues_after_a_failed_case_and_writes_an_escaped_summary(local_summary_rows):
    statuses = [(row["patient"], row["status"]) for row in local_summary_rows]
    assert statuses == [("'=cmd()", "passed"), ("B2", "passed"), ("BAD", "failed"), ("C3", "passed")]
    assert float(local_summary_rows[0]["min_brain_detail"]) > 0.015


def test_a_case_is_recomputed_when_an_input_file_changes(phantom_directory, tmp_path):
    input_directory = shutil.copytree(phantom_directory, tmp_path / "in")
    assert run_regfuse("run", input_directory, "--out", tmp_path / "out").returncode == 0
    (input_directory / "t2_rtstruct.dcm").touch()
    assert "results in" in run_regfuse("run", input_directory, "--out", tmp_path / "out").stdout


def test_the_cluster_rejects_an_untrusted_certificate(cluster, tmp_path):
    key_path, certificate_path = create_self_signed_certificate(tmp_path, "untrusted")
    tls_section = cluster.workers_section["tls"] | {"key": key_path, "certificate": certificate_path}
    workers_config = WorkersConfig.model_validate(cluster.workers_section | {"timeout": "1s", "tls": tls_section})
    with closing(WorkerPool(workers_config, tmp_path)) as pool, pytest.raises(WorkerLostError, match="certificate"):
        pool.wait_for_result(pool.submit_task("builtins:int"))


def test_a_sweep_runs_on_the_cluster(cluster, tmp_path):
    options = ["--task=liver-ultrasound", "--phantoms=2", "--cost=cacd", "--trials=1"]
    result = run_regfuse("sweep", "--out", tmp_path, "--config", cluster.config_path, *options)
    assert "cross-validated" in result.stdout, result.stdout + result.stderr
    rows = read_csv_rows(tmp_path / "sweep.csv")
    assert {row["vein_clip_mm"] for row in rows} > {"3.82"}
    assert min(float(row["final_error_mm"]) for row in rows) < 5


def test_a_node_computes_on_the_cluster_with_a_shared_image_directory(cluster, phantom_directory, tmp_path):
    datasets = copy_as_patient(list_dicom_files(phantom_directory), "N1")
    with MockTps(tmp_path / "tps") as tps:
        config_values = create_config_values(tps.port) | {"workers": cluster.workers_section}
        config_values["node"]["image_dir"] = str(tmp_path / "shared")
        with NodeProcess(tmp_path / "node", config_values) as node:
            send_instances(datasets, node.port)
            node.wait_for_case("N1", "done")
            assert node.get_worker_pids() == []
            assert list_dicom_files(node.data_directory) == []
    results = [dcmread(path) for path in tps.received_paths]
    assert_correct_results(results, find_by_modality(datasets, "CT"), find_by_modality(datasets, "MR"))
    assert "Surname" not in cluster.read_worker_logs()


def test_the_cluster_reproduces_the_local_results_when_a_worker_is_killed(
    cohort_directory, local_summary_rows, disposable_cluster, tmp_path
):
    arguments = ["run", cohort_directory, "--out", tmp_path, "--config", disposable_cluster.config_path]
    with subprocess.Popen([REGFUSE_EXECUTABLE, *arguments], stdout=subprocess.DEVNULL) as process:
        # Two progress files mean that each worker is computing a case.
        wait_until(lambda: len(list(tmp_path.glob("*/progress"))) == 2)
        disposable_cluster.worker_processes[0].kill()
        process.wait(300)
    assert read_summary_rows(tmp_path) == local_summary_rows
    assert "Surname" not in disposable_cluster.read_worker_logs()
