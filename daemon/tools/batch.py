"""`regfuse run`: the node's matcher and workers, applied to directories."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from daemon.config.schema import Config, WorkersConfig
from daemon.database.node_database import NodeDatabase
from daemon.domain.candidate import CaseCandidate
from daemon.domain.enums import CaseState
from daemon.domain.errors import NodeStateError
from daemon.domain.job import NewJob, read_progress
from daemon.domain.series import SeriesRecord
from daemon.matching.matcher import match_series
from daemon.system.errors import DependencyError
from daemon.system.hashing import compute_fingerprint
from daemon.system.logs import format_exception_location
from daemon.tools.batch_results import BatchResult, BatchStatus, write_summary
from daemon.tools.directory_scan import ScanResult, contains_instance_file, format_path, scan_directories
from daemon.workers.errors import CaseFailedError
from daemon.workers.pool import WorkerPool
from daemon.workflows.registry import create_default_routes, get_workflow, load_quality_record
from dicom_io.writers.series_metadata import SOFTWARE_VERSION
from pipeline.core.errors import InvalidInputError

# Written last in the directory of a case, with the fingerprint of its inputs and the size of each result file.
_COMPLETION_FILE = "finished"
_CACHE_PREFIX = ".regfuse-cache-"
_PROGRESS_INTERVAL_SECONDS = 0.1
_MAX_NAMED_FILES = 5


def _format_patient_id(series: SeriesRecord) -> str:
    return series.header.patient.id or "(no ID)"


def _create_case_result(candidate: CaseCandidate, status: BatchStatus, reason: str) -> BatchResult:
    series_pair = " to ".join(series.label for series in (candidate.moving, candidate.fixed) if series)
    patient_id = _format_patient_id(candidate.fixed)
    return BatchResult(patient_id=patient_id, subject=series_pair, status=status, reason=reason)


def _format_file_state(path: Path) -> str:
    status = path.stat()
    return f"{format_path(path)} {status.st_size} {status.st_mtime_ns}"


def _compute_job_fingerprint(job: NewJob) -> str:
    """Hash everything that determines the result: the version, the settings and the state of each input file."""
    route = job.route
    paths = [instance.path for series in job.inputs.values() for instance in series.instances]
    paths += [path for role_paths in job.attachment_paths.values() for path in role_paths]
    if route.model_path:
        paths.append(route.model_path)
    output_names = get_workflow(route.workflow).get_output_names(route)
    settings = repr((route.get_settings(), output_names, job.uid_root, job.commissioning_record))
    return compute_fingerprint([SOFTWARE_VERSION, settings, *map(_format_file_state, paths)])


def _write_completion_file(directory: Path, fingerprint: str) -> None:
    paths = (path for path in directory.rglob("*") if path.is_file())
    file_sizes = {str(path.relative_to(directory)): path.stat().st_size for path in paths}
    (directory / _COMPLETION_FILE).write_text(json.dumps({"fingerprint": fingerprint, "file_sizes": file_sizes}))


def _has_complete_result(directory: Path, fingerprint: str) -> bool:
    """Return whether `directory` holds every file that a run wrote for the job with `fingerprint`, at its full size."""
    try:
        completion = json.loads((directory / _COMPLETION_FILE).read_bytes())
        load_quality_record(directory)
        return completion["fingerprint"] == fingerprint and all(
            (directory / name).stat().st_size == size for name, size in completion["file_sizes"].items()
        )
    except FileNotFoundError, NotADirectoryError, InvalidInputError, ValueError, KeyError, TypeError:
        return False


def _describe_other_files(root: Path, other_files: Sequence[Path]) -> str:
    if root in other_files:
        return "the file is not a DICOM instance"
    names = [format_path(path.relative_to(root)) for path in other_files if path.is_relative_to(root)]
    if not names:
        return "the directory contains no files"
    remainder = f" and {len(names) - _MAX_NAMED_FILES} more" if len(names) > _MAX_NAMED_FILES else ""
    return f"the directory contains no DICOM instance, only {', '.join(names[:_MAX_NAMED_FILES])}{remainder}"


def _iter_path_results(paths: Sequence[Path], scan: ScanResult) -> Iterator[BatchResult]:
    """Yield a result for each unreadable file or directory, and for each of `paths` that has nothing to read."""
    for path, reason in scan.unreadable_files.items():
        yield BatchResult(patient_id="", subject=format_path(path), status=BatchStatus.UNREADABLE, reason=reason)
    # Resolved, because a directory that two of `paths` lead to is listed under only one of them.
    directories = {path.parent for path in (*scan.dicom_files, *scan.unreadable_files)}
    resolved_directories = {directory.resolve() for directory in directories}
    used_paths = {*scan.dicom_files, *scan.unreadable_files, *directories, *resolved_directories}
    used_paths |= {parent for directory in directories | resolved_directories for parent in directory.parents}
    for path in paths:
        if used_paths.isdisjoint({path, path.resolve()}):
            reason = _describe_other_files(path, scan.other_files)
            yield BatchResult(patient_id="", subject=format_path(path), status=BatchStatus.SKIPPED, reason=reason)


def _read_commissioning_records(config: Config) -> dict[str, Any]:
    """Return the records by route name, or none if the node of `config` has no database."""
    with suppress(NodeStateError, DependencyError):
        database = NodeDatabase(config.node.data_directory, config.node.image_directory)
        with closing(database):
            return {route.name: database.commissionings.get_record(route.name) for route in config.routes}
    return {}


class BatchRunner:
    """Registers the cases in directories. Without `config`, default routes are chosen for each patient."""

    def __init__(self, config: Config | None, output_directory: Path, report_progress: Callable[[str], None]) -> None:
        self._output_directory = output_directory.absolute()
        self._report_progress = report_progress
        self._routes = config.routes if config else ()
        self._workers_config = config.workers if config else WorkersConfig()
        self._uid_root = config.node.uid_root if config else None
        self._commissioning_records = _read_commissioning_records(config) if config else {}

    def _get_case_directory(self, candidate: CaseCandidate) -> Path:
        """The name derives from the inputs, so that a later run finds it, and contains no text from the files."""
        assert candidate.moving is not None
        moving_type = candidate.moving.weighting or candidate.moving.header.modality
        return self._output_directory / f"{candidate.route.name}-{moving_type}-{candidate.fingerprint[:10]}"

    def _process_with_retries(self, pool: WorkerPool, job: NewJob) -> None:
        max_attempts = self._workers_config.max_attempts
        for attempt in range(1, max_attempts + 1):
            try:
                pool.process_job(job)
                pool.write_report(job, keep_view=False)
                return
            except CaseFailedError as error:
                if not error.is_retryable or attempt == max_attempts:
                    raise

    def _compute_case(self, pool: WorkerPool, candidate: CaseCandidate) -> BatchResult:
        directory = self._get_case_directory(candidate)
        record = self._commissioning_records.get(candidate.route.name)
        job = NewJob.from_candidate(candidate, directory, uid_root=self._uid_root, commissioning_record=record)
        try:
            fingerprint = _compute_job_fingerprint(job)
            is_resumed = _has_complete_result(directory, fingerprint)
            if not is_resumed:
                self._process_with_retries(pool, job)
                _write_completion_file(directory, fingerprint)
        except (CaseFailedError, OSError) as error:
            shutil.rmtree(directory, ignore_errors=True)
            return _create_case_result(candidate, BatchStatus.FAILED, str(error))
        quality = load_quality_record(directory)
        assert quality.verdict is not None
        result = _create_case_result(candidate, BatchStatus(quality.verdict), quality.reason or "")
        return replace(result, directory=directory, quality=quality, is_resumed=is_resumed)

    def _match_patient(
        self, patient_series: list[SeriesRecord], conflicting_series: Mapping[str, str]
    ) -> Iterator[CaseCandidate | BatchResult]:
        """Yield the candidates that can be computed, and a result for each other candidate and unused series."""
        match_result = match_series(patient_series, self._routes or create_default_routes(patient_series))
        paired_fixed_series = {candidate.fixed for candidate in match_result.candidates if candidate.moving}
        for candidate in match_result.candidates:
            conflicts = [conflicting_series[uid] for uid in candidate.series_uids if uid in conflicting_series]
            if conflicts:
                yield _create_case_result(candidate, BatchStatus.HELD, conflicts[0])
            elif candidate.state is CaseState.QUEUED:
                yield candidate
            elif candidate.moving or candidate.fixed not in paired_fixed_series:
                if candidate.state is CaseState.HELD:  # its reason may suggest an action that only a node has
                    yield _create_case_result(candidate, BatchStatus.HELD, candidate.input_problem or candidate.reason)
                else:
                    yield _create_case_result(candidate, BatchStatus.FAILED, candidate.reason)
        for series in patient_series:
            if series.uid not in match_result.used_uids:
                yield BatchResult(
                    patient_id=_format_patient_id(series),
                    subject=series.label,
                    status=BatchStatus.SKIPPED,
                    reason="; ".join(match_result.selection_reasons[series.uid]),
                )

    def _find_cases(self, paths: Sequence[Path]) -> list[CaseCandidate | BatchResult]:
        scan = scan_directories(paths)
        entries: list[CaseCandidate | BatchResult] = list(_iter_path_results(paths, scan))
        for patient_series in scan.patients.values():
            try:
                entries += list(self._match_patient(patient_series, scan.conflicting_series))
            except Exception as error:  # one patient's data must not end the run
                patient_id = patient_series[0].instances[0].header.patient.id
                reason = format_exception_location(error)
                entries.append(
                    BatchResult(patient_id=patient_id, subject="matching", status=BatchStatus.FAILED, reason=reason)
                )
        return entries

    def _iter_results(self, paths: Sequence[Path], cache_directory: Path) -> Iterator[BatchResult]:
        if not contains_instance_file(paths):
            yield from _iter_path_results(paths, scan_directories(paths))
            return
        # The workers import their libraries while this process reads the headers.
        pool = WorkerPool(self._workers_config, cache_directory, self._routes)
        executor = ThreadPoolExecutor(self._workers_config.count)
        try:
            self._report_progress("reading the DICOM headers")
            entries = self._find_cases(paths)
            yield from (entry for entry in entries if isinstance(entry, BatchResult))
            candidates = [entry for entry in entries if isinstance(entry, CaseCandidate)]
            futures = [executor.submit(self._compute_case, pool, candidate) for candidate in candidates]
            for case_number, (candidate, future) in enumerate(zip(candidates, futures), 1):
                while not wait([future], timeout=_PROGRESS_INTERVAL_SECONDS).done:
                    progress = read_progress(self._get_case_directory(candidate))
                    self._report_progress(f"case {case_number} of {len(candidates)}: {progress}")
                yield future.result()
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
            pool.close()

    def process_paths(self, paths: Sequence[Path]) -> Iterator[BatchResult]:
        """Yield the results for the files in `paths`, and then write summary.csv.

        A case that an earlier run finished in the same output directory, from the same inputs, is not computed again
        while all its files are there.
        """
        self._output_directory.mkdir(parents=True, exist_ok=True)
        for stale_cache in self._output_directory.glob(f"{_CACHE_PREFIX}*"):  # left by a run that was killed
            shutil.rmtree(stale_cache, ignore_errors=True)
        results = []
        with TemporaryDirectory(prefix=_CACHE_PREFIX, dir=self._output_directory, ignore_cleanup_errors=True) as cache:
            for result in self._iter_results(paths, Path(cache)):
                results.append(result)
                yield result
        write_summary(results, self._output_directory)
