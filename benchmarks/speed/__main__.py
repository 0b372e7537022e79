"""Time each feature through each interface, compared with elastix and Orthanc, and print the manual's tables."""

import argparse
import os
import shutil
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.cases import crop_to_head, load_case
from benchmarks.speed.inputs import CaseName, write_case
from benchmarks.speed.node_timings import REPEAT_COUNT, measure_head_case, measure_large_database, measure_liver_case
from benchmarks.timing import measure_command_seconds
from tests.support.requirements import REPOSITORY_ROOT

_HEAD_CASE_NAMES = (CaseName.SMALL, CaseName.TYPICAL, CaseName.LARGE)
_OTHER_SECTION = "other"
_SECTIONS = [*(name.value for name in CaseName), _OTHER_SECTION]


def _measure_elastix_seconds(case_directory):
    from benchmarks.elastix import register_with_elastix  # only the head cases need the "benchmark" extra

    case = load_case(case_directory)
    return register_with_elastix(crop_to_head(case.ct), case.mr, case.ct_points_mm).seconds


def _measure_head_features(case_directory, work_directory, repeat_count):
    measurement = {"elastix, one registration alone, s": _measure_elastix_seconds(case_directory)}
    measurement |= measure_head_case(case_directory, work_directory / "environment", repeat_count)
    output_directory = work_directory / "output"
    measurement["`regfuse run`, cold, with the report, s"] = measure_command_seconds(
        "run", case_directory, "--out", output_directory
    )
    measurement["`regfuse check --explain`, s"] = measure_command_seconds(
        "check", "--config", REPOSITORY_ROOT / "config.yaml", "--explain", case_directory
    )
    shutil.rmtree(output_directory)
    return measurement


def _measure_other_features(case_directory, work_directory):
    measurement = measure_large_database(case_directory, work_directory / "environment")
    measurement["`regfuse --help`, s"] = median(measure_command_seconds("--help") for _ in range(REPEAT_COUNT))
    for task in ("mr-to-ct", "liver-ultrasound"):
        measurement[f"`regfuse train`, {task}, 2 phantoms and 5 epochs, s"] = measure_command_seconds(
            "train", "--task", task, "--phantoms", 2, "--epochs", 5, "--out", work_directory / f"{task}.npz"
        )
    return measurement


def _format_value(value):
    if value is None:
        return ""
    return f"{value:.2f}" if value < 1 else f"{value:.1f}"


def _print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_markdown_table(measurements_by_column):
    labels = dict.fromkeys(label for measurement in measurements_by_column.values() for label in measurement)
    if not labels:
        return
    headings = ["", *measurements_by_column]
    print()
    _print_row(headings)
    _print_row("---" for _ in headings)
    for label in labels:
        values = [_format_value(measurement.get(label)) for measurement in measurements_by_column.values()]
        _print_row([label, *values])


def run_sections(sections, seed, input_directory, work_directory):
    """Run the named sections and print their tables. Cases that `input_directory` lacks are written there."""

    def get_case_directory(name):
        directory = input_directory / name
        if not directory.exists():
            write_case(name, seed, directory)
        return directory

    head_measurements = {}
    for name in _HEAD_CASE_NAMES:
        if name in sections:
            repeat_count = 1 if name is CaseName.LARGE else REPEAT_COUNT
            head_measurements[name] = _measure_head_features(get_case_directory(name), work_directory, repeat_count)
    _print_markdown_table(head_measurements)

    measurement = {}
    if CaseName.LIVER in sections:
        liver_directory = get_case_directory(CaseName.LIVER)
        head_directory = get_case_directory(CaseName.TYPICAL)
        measurement |= measure_liver_case(liver_directory, head_directory, work_directory / "environment")
    if _OTHER_SECTION in sections:
        measurement |= _measure_other_features(get_case_directory(CaseName.SMALL), work_directory)
    _print_markdown_table({"": measurement})


def main():
    """Run the benchmark from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=_SECTIONS)
    parser.add_argument("--seed", type=int, default=900)
    parser.add_argument("--inputs", type=Path, help="directory in which to keep the cases; existing ones are reused")
    parser.add_argument(
        "--nagle", action="store_true", help="keep Nagle's algorithm on in DCMTK and Orthanc, which slows them"
    )
    arguments = parser.parse_args()
    if not arguments.nagle:
        os.environ["TCP_NODELAY"] = "1"
    with TemporaryDirectory() as directory_name:
        work_directory = Path(directory_name)
        run_sections(arguments.only, arguments.seed, arguments.inputs or work_directory, work_directory)


if __name__ == "__main__":
    main()
