"""Measure cases per hour and core for copies of one case with `regfuse run`, locally and on a Dask cluster."""

import argparse
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from benchmarks.speed.inputs import write_patient_copy
from benchmarks.timing import measure_command_seconds
from tests.support.config import create_config_values
from tests.support.dicom_files import list_dicom_files
from tests.support.programs import start_dask_cluster


def _print_throughput(label, workers_section, cohort_directory, work_directory):
    """Process the cohort, and print a Markdown table row with the seconds per case and the cases per core-hour."""
    config_path = work_directory / "config.yaml"
    config_path.write_text(yaml.safe_dump(create_config_values(tps_port=1) | {"workers": workers_section}))
    output_directory = work_directory / "output"
    seconds = measure_command_seconds("run", cohort_directory, "--out", output_directory, "--config", config_path)
    shutil.rmtree(output_directory)
    seconds_per_case = seconds / len(list(cohort_directory.iterdir()))
    print(f"| {label} | {seconds_per_case:.1f} | {3600 / seconds_per_case / os.cpu_count():.0f} |", flush=True)


def main():
    """Run the benchmark from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path)
    parser.add_argument("--patients", dest="patient_count", type=int, default=12)
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        cohort_directory = directory / "cohort"
        for index in range(arguments.patient_count):
            write_patient_copy(list_dicom_files(arguments.case), f"P{index}", cohort_directory / str(index))
        _print_throughput("1 local worker", {"count": 1}, cohort_directory, directory)
        _print_throughput("2 local workers", {"count": 2}, cohort_directory, directory)
        with start_dask_cluster(directory) as (workers_section, _):
            _print_throughput("2 Dask workers of one core each", workers_section, cohort_directory, directory)


if __name__ == "__main__":
    main()
