"""Generation of a run's examples in its work directory, where they remain until the run has finished."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from daemon.config.schema import Config
from daemon.domain.candidate import CaseCandidate
from daemon.domain.enums import CaseState
from daemon.domain.job import NewJob, SeriesInput
from daemon.domain.series import SeriesRecord
from daemon.matching.matcher import match_series
from daemon.matching.series_index import SeriesIndex
from daemon.system.filesystem import is_present
from daemon.tools.directory_scan import scan_directories
from daemon.tools.training.dataset import COMPLETION_FILE, FIRST_TRAINING_PHANTOM_SEED, DatasetConfig, Subject
from daemon.tools.training.run_environment import MessageCallback, get_concurrent_task_count, get_liver_route
from daemon.workers.errors import CaseFailedError
from daemon.workers.pool import WorkerPool
from daemon.workflows.registry import create_default_routes
from pipeline.core.errors import InvalidInputError
from pipeline.learning.enums import Task

_HEAD_EXAMPLES_MODULE = "daemon.tools.training.head_examples"
_LIVER_EXAMPLES_MODULE = "daemon.tools.training.liver_examples"
_SEED_HEX_DIGIT_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class _ExampleSource:
    """A phantom, an image pair or an ultrasound volume, which fills one directory of examples."""

    directory_name: str
    description: str
    write_examples: Callable[[Path], None]


@dataclass(frozen=True, kw_only=True)
class DatasetBuilder:
    """Generates examples in the workers of `pool`, except those that an interrupted run has completed."""

    dataset_config: DatasetConfig
    node_config: Config | None
    pool: WorkerPool
    work_directory: Path
    print_message: MessageCallback

    def build_subjects(self, input_paths: Sequence[Path]) -> list[Subject]:
        """Return the phantoms, then the patients under `input_paths`. Unusable inputs are reported and skipped."""
        scan_result = scan_directories(input_paths)
        for path, reason in scan_result.unreadable_files.items():
            self.print_message(f"skipped {path}: {reason}")
        phantom_count = self.dataset_config.phantom_count
        sources_by_subject = [[self._create_phantom_source(index)] for index in range(phantom_count)]
        for patient_series in scan_result.patients.values():
            if self.dataset_config.preprocessing.is_segmentation:
                sources_by_subject.append(self._create_ultrasound_sources(patient_series))
            else:
                sources_by_subject.append(self._create_pair_sources(patient_series))

        executor = ThreadPoolExecutor(get_concurrent_task_count(self.node_config))
        try:
            directories_by_subject = list(executor.map(self._prepare_sources, sources_by_subject))
        finally:
            # An interruption must not wait for the remaining subjects.
            executor.shutdown(wait=False, cancel_futures=True)
        return [
            Subject(directories, is_phantom=index < phantom_count)
            for index, directories in enumerate(directories_by_subject)
            if directories
        ]

    def _prepare_sources(self, sources: Sequence[_ExampleSource]) -> tuple[Path, ...]:
        """Write the missing examples of one subject, and return the directories that are complete."""
        directories = []
        for source in sources:
            directory = self.work_directory / source.directory_name
            try:
                if not is_present(directory / COMPLETION_FILE):
                    self.print_message(f"preparing {source.description}")
                    source.write_examples(directory)
            except (CaseFailedError, InvalidInputError) as error:
                shutil.rmtree(directory, ignore_errors=True)
                self.print_message(f"skipped {source.description}: {error}")
            else:
                directories.append(directory)
        return tuple(directories)

    def _create_phantom_source(self, index: int) -> _ExampleSource:
        return _ExampleSource(
            directory_name=f"phantom-{index}",
            description=f"phantom {index + 1} of {self.dataset_config.phantom_count}",
            write_examples=partial(self._write_phantom_examples, FIRST_TRAINING_PHANTOM_SEED + index),
        )

    def _create_pair_sources(self, patient_series: list[SeriesRecord]) -> list[_ExampleSource]:
        task = self.dataset_config.task
        if task is Task.MR_TO_MR:
            patient_series = [series for series in patient_series if series.header.modality != "CT"]
        routes = self.node_config.routes if self.node_config else create_default_routes(patient_series)
        return [
            _ExampleSource(
                directory_name=f"pair-{candidate.fingerprint}",
                description=str(candidate.fixed.instances[0].path.parent),
                write_examples=partial(self._write_pair_examples, candidate),
            )
            for candidate in match_series(patient_series, routes).candidates
            if candidate.route.task == task
        ]

    def _create_ultrasound_sources(self, patient_series: list[SeriesRecord]) -> list[_ExampleSource]:
        return [
            _ExampleSource(
                directory_name=f"volume-{series.fingerprint}",
                description=str(series.instances[0].path),
                write_examples=partial(self._write_ultrasound_examples, series, patient_series),
            )
            for series in patient_series
            if series.header.modality == "US"
        ]

    def _write_phantom_examples(self, seed: int, directory: Path) -> None:
        module = _LIVER_EXAMPLES_MODULE if self.dataset_config.preprocessing.is_segmentation else _HEAD_EXAMPLES_MODULE
        future = self.pool.submit_task(f"{module}:write_phantom_examples", self.dataset_config, directory, seed)
        self.pool.wait_for_result(future)

    def _write_pair_examples(self, candidate: CaseCandidate, directory: Path) -> None:
        if candidate.state is not CaseState.QUEUED:
            raise InvalidInputError(candidate.reason)
        job = NewJob.from_candidate(candidate, directory)
        seed = int(candidate.fingerprint[:_SEED_HEX_DIGIT_COUNT], 16)
        self.pool.run_job_task(job, f"{_HEAD_EXAMPLES_MODULE}:write_patient_examples", self.dataset_config, seed)

    def _write_ultrasound_examples(
        self, series: SeriesRecord, patient_series: list[SeriesRecord], directory: Path
    ) -> None:
        if series.rejection_reason:
            raise InvalidInputError(series.rejection_reason)
        structure_sets = SeriesIndex(patient_series).get_structure_sets(series)
        series_input = SeriesInput.from_contoured_series(series, structure_sets, get_liver_route(self.node_config))
        task_name = f"{_LIVER_EXAMPLES_MODULE}:write_patient_examples"
        self.pool.wait_for_result(self.pool.submit_task(task_name, self.dataset_config, directory, series_input))
