"""Feed corrupted series, structure sets, doses and configs to their readers.

Each input must either be read or be rejected with `InvalidInputError` or `ConfigError`.
"""

import argparse
import random
import resource
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from pydicom import dcmread

from daemon.config.loading import ConfigError
from daemon.matching.matcher import match_series
from daemon.system.logs import silence_library_logs
from daemon.tools.directory_scan import scan_directories
from daemon.workflows.registry import create_default_routes, load_node_config
from dicom_io.readers.dose import read_dose
from dicom_io.readers.series import read_series_directory
from dicom_io.readers.structure_sets import read_structure_set
from dicom_io.writers.images import create_planning_grid, write_resampled_mr
from dicom_io.writers.series_metadata import SeriesMetadata
from dicom_io.writers.structure_sets import write_structure_set
from pipeline.core.errors import InvalidInputError
from pipeline.core.transforms import RigidTransform
from pipeline.structures.propagation import propagate_roi
from pipeline.structures.surface import RoiSurface
from tests.support.dicom_files import list_dicom_files
from tests.support.requirements import REPOSITORY_ROOT
from tests.support.series_factory import SeriesFactory, write_dose

_BOUNDARY_VALUES = (b"\xff\xff", b"\xff\xff\xff\xff", b"\0\0", b"9999", b"-1", b"1e99", b"nan")
_SYNTAX_TOKENS = (b"\\", b"[", b"&a", b"*a", b": ")  # the DICOM value delimiter, then YAML
_MUTATED_PREFIX_BYTES = 3000
_SAME_LENGTH_PROBABILITY = 0.9
_TRUNCATION_PROBABILITY = 0.03
_METADATA = SeriesMetadata(1, "Output")


def mutate_bytes(content, rng):
    """Overwrite a few random ranges of `content`, and occasionally truncate the result."""
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 6])):
        offset = rng.randrange(len(data))
        random_byte = rng.randbytes(1)
        random_digit = str(rng.randrange(10)).encode()
        token = rng.choice([*_BOUNDARY_VALUES, *_SYNTAX_TOKENS, random_byte, random_digit])
        replaced_length = len(token) if rng.random() < _SAME_LENGTH_PROBABILITY else rng.randrange(9)
        data[offset : offset + replaced_length] = token
    if rng.random() < _TRUNCATION_PROBABILITY:
        del data[rng.randrange(len(data)) :]
    return bytes(data)


def _create_targets(directory):
    """Write one valid input of each kind. Return, by kind, its path and a function that processes the file."""
    factory = SeriesFactory(directory / "input")
    mr_directory = factory.write_series("T2")
    mr = read_series_directory(mr_directory)
    grid = mr.volume.grid
    structure_set_path = factory.write_structure_set(mr_directory)
    ct_slice = dcmread(list_dicom_files(factory.write_series("CT"))[0])
    dose_path = write_dose(ct_slice, (0, 0, 0), directory / "dose.dcm")
    config_path = (REPOSITORY_ROOT / "config.yaml").copy(directory / "config.yaml")

    def process_series():
        for patient_series in scan_directories([factory.directory]).patients.values():
            match_series(patient_series, create_default_routes(patient_series))
        series = read_series_directory(mr_directory)
        create_planning_grid(series.volume.grid)
        output_directory = directory / "output"
        write_resampled_mr(
            series.volume, series, series, _METADATA, output_directory, is_deformed=False, registration=None
        )

    def process_structure_set():
        rois = read_structure_set(structure_set_path, mr.header.frame_of_reference_uid, grid).rois
        for roi in rois:
            RoiSurface.from_roi(roi, grid)
        propagated_rois = [propagate_roi(roi, grid, grid, RigidTransform(), RigidTransform()) for roi in rois]
        write_structure_set(propagated_rois, mr, _METADATA, directory / "output.dcm")

    process_structure_set()  # loads the compiled kernels
    return {
        "series": (mr.paths[0], process_series),
        "structure set": (structure_set_path, process_structure_set),
        "dose": (dose_path, lambda: read_dose(dose_path)),
        "config": (config_path, lambda: load_node_config(config_path)),
    }


def run_fuzzer(directory, round_count, seed):
    """Return the number of inputs read and rejected for each kind, and the seconds of the slowest round."""
    targets = _create_targets(directory)
    rng = random.Random(seed)
    counts = Counter()
    slowest_seconds = 0.0
    for _ in range(round_count):
        start_time = time.monotonic()
        kind = rng.choice(list(targets))
        path, process_input = targets[kind]
        original = path.read_bytes()
        path.write_bytes(mutate_bytes(original[:_MUTATED_PREFIX_BYTES], rng) + original[_MUTATED_PREFIX_BYTES:])
        try:
            process_input()
        except InvalidInputError, ConfigError:
            counts[f"{kind} rejected"] += 1
        else:
            counts[f"{kind} read"] += 1
        path.write_bytes(original)
        slowest_seconds = max(slowest_seconds, time.monotonic() - start_time)
    return dict(sorted(counts.items())), slowest_seconds


def main():
    """Run the fuzzer from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", dest="round_count", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    silence_library_logs()
    with TemporaryDirectory() as directory_name:
        counts, slowest_seconds = run_fuzzer(Path(directory_name), arguments.round_count, arguments.seed)
    peak_memory_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
    print(f"{counts} slowest {slowest_seconds:.2f} s, peak {peak_memory_mb} MB")


if __name__ == "__main__":
    main()
