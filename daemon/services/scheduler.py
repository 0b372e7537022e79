"""The scheduler: matches the patients that are due, starts the jobs of queued cases, and records their results."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from daemon.cases.reconciliation import match_patient
from daemon.cases.renames import adopt_config
from daemon.config.routes import Role
from daemon.domain.candidate import CaseCandidate, Pairing, RetrieveRequest
from daemon.domain.case import REPORT_DUE, Case
from daemon.domain.enums import CaseState
from daemon.domain.errors import CaseNotFoundError
from daemon.domain.job import REPORT_INSTANCE_FILE, Job, JobResult, SeriesInput
from daemon.domain.transitions import CaseEvent
from daemon.services.context import NodeContext
from daemon.services.jobs import create_job, restore_candidate
from daemon.services.supervisor import send_heartbeat
from daemon.system.errors import DependencyError
from daemon.system.filesystem import sync_results
from daemon.system.logs import format_exception_location
from daemon.workers.errors import CaseFailedError
from daemon.workers.pool import WorkerPool
from pipeline.quality.checks import Verdict

# Only a series that arrived within this time is preprocessed before its case is queued.
_PREPROCESSING_WINDOW_SECONDS = 60
_MISSING_INPUTS_REASON = "an input series of the case has changed or no longer exists"


@dataclass(frozen=True)
class _TaskOutput:
    checksums: dict[Path, str]  # of the files, which are synced to disk
    result: JobResult | None = None  # None for a report


@dataclass(frozen=True)
class _RunningTask:
    job: Job
    future: Future[_TaskOutput]
    is_report: bool


def _run_task(pool: WorkerPool, job: Job, is_report: bool) -> _TaskOutput:
    """Compute a case or write its report on a worker, and sync the new files. Raises `CaseFailedError`."""
    directory = job.output_directory
    result = None
    paths: Iterable[Path]
    try:
        if is_report:
            pool.write_report(job, keep_view=True)
            paths = [*directory.glob("report.*"), *directory.glob("view/*")]
        else:
            result = pool.process_job(job)
            paths = directory.rglob("*")
        checksums = sync_results([*paths, directory, directory.parent])
    except OSError as error:
        raise CaseFailedError(f"the results could not be written: {error.strerror}", is_retryable=True) from None
    return _TaskOutput(checksums, result)


def _format_failure(error: BaseException) -> str:
    return str(error) if isinstance(error, CaseFailedError) else format_exception_location(error)


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, CaseFailedError) and error.is_retryable


class Scheduler:
    """Runs up to `workers.count` tasks for each workflow. Construction requeues the cases that were running.

    `on_retrieve_requests` gets a patient key and the inputs that the patient's cases currently lack.
    """

    def __init__(
        self,
        context: NodeContext,
        get_pool: Callable[[str], WorkerPool],
        on_retrieve_requests: Callable[[str, Sequence[RetrieveRequest]], None],
        on_outbox_change: Callable[[], None],
    ) -> None:
        self._context = context
        self._database = context.database
        self._cases = context.database.cases
        self._get_pool = get_pool
        self._on_retrieve_requests = on_retrieve_requests
        self._on_outbox_change = on_outbox_change
        self._max_task_count = context.config.workers.count
        self._executors_by_workflow: dict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(self._max_task_count, "case")
        )
        self._running_tasks: dict[int, _RunningTask] = {}
        self._report_attempt_counts: Counter[int] = Counter()
        self._requeue_interrupted_cases()
        adopt_config(self._database, context.config)

    @property
    def is_busy(self) -> bool:
        """Whether a task is running or has yet to be collected."""
        return bool(self._running_tasks)

    def poll_once(self) -> None:
        """Record the finished tasks, match the patients that are due, and start new tasks."""
        self._context.transfers.record_ended_transfers(self._context.config.node.network_timeout.total_seconds())
        self.collect_finished_jobs()
        for patient_key in self._database.match_queue.list_due_patients(self._database.clock.get_time()):
            with self._isolate_errors(patient_key):
                candidates = self._match_patient(patient_key)
                self._preprocess_complete_series(patient_key, candidates)
        # Reports come first, because they are short and their series are still cached.
        for case in [*self._cases.list_with_report_due(), *self._cases.list_by_state(CaseState.QUEUED)]:
            route = self._context.config.get_route(case.route_name)
            if route is None or case.id in self._running_tasks or not self._has_capacity(route.workflow):
                continue
            with self._isolate_errors(case.patient_key, case.id):
                if case.state == CaseState.QUEUED:
                    self._start_case(case.id)
                else:
                    self._start_report(case)

    def collect_finished_jobs(self) -> None:
        """Record the result of each task that has ended."""
        for case_id, task in list(self._running_tasks.items()):
            if not task.future.done():
                continue
            with self._isolate_errors(self._cases.get_case(case_id).patient_key, case_id):
                if task.is_report:
                    self._finish_report(case_id, task)
                else:
                    self._finish_case(case_id, task)
            self._running_tasks.pop(case_id, None)
            with suppress(DependencyError):  # the retention service retries, and reports the failure
                self._database.directories.delete_unreferenced(case_id)
            self._on_outbox_change()

    def _requeue_interrupted_cases(self) -> None:
        reason = "the node stopped while the case was running"
        for case in self._cases.list_by_state(CaseState.RUNNING):
            # This does not count as an attempt, because a case can crash only its worker, never the node.
            self._cases.apply_event(case, CaseEvent.QUEUE, reason, attempt_count=case.attempt_count - 1)

    def _has_capacity(self, workflow_name: str) -> bool:
        """Return False also while the workers are failing, so that cases stay queued and keep their attempts."""
        task_count = sum(task.job.route.workflow == workflow_name for task in self._running_tasks.values())
        return task_count < self._max_task_count and self._get_pool(workflow_name).is_healthy

    @contextmanager
    def _isolate_errors(self, patient_key: str, case_id: int | None = None) -> Iterator[None]:
        """On an internal error, fail the case, or else the patient's unstarted cases, so that all others continue."""
        send_heartbeat()
        try:
            yield
        except DependencyError:
            raise
        except Exception as error:
            reason = format_exception_location(error)
            with self._database.transaction():
                if case_id is None:
                    self._fail_matching(patient_key, reason)
                else:
                    self._fail_task(case_id, reason)

    def _fail_matching(self, patient_key: str, reason: str) -> None:
        self._database.match_queue.remove_patient(patient_key)
        self._database.audit.record_event("fault", f"matching a patient failed: {reason}", alert=True)
        for case in self._cases.list_by_patient(patient_key):
            if case.state in (CaseState.WAITING, CaseState.QUEUED):
                self._cases.apply_event(case, CaseEvent.FAIL, reason)

    def _fail_task(self, case_id: int, reason: str) -> None:
        try:
            case = self._cases.get_case(case_id)
        except CaseNotFoundError:  # matching has dropped it
            return
        if case.is_report_due and case.state != CaseState.QUEUED:
            self._record_report(case_id, reason)
        elif case.state in (CaseState.QUEUED, CaseState.RUNNING):
            self._cases.apply_event(case, CaseEvent.FAIL, reason)

    def _match_patient(self, patient_key: str) -> list[CaseCandidate]:
        context = self._context
        result = match_patient(
            self._database,
            context.config.routes,
            patient_key,
            is_receiving=lambda: bool(context.transfers.get_active_series(patient_key)),
            get_open_transfer_ids=context.transfers.get_open_ids,
        )
        self._on_retrieve_requests(patient_key, result.retrieve_requests)
        return result.candidates

    def _preprocess_complete_series(self, patient_key: str, candidates: Sequence[CaseCandidate]) -> None:
        """Start on the complete series of waiting cases while the other inputs arrive or the quiet time passes."""
        arriving_uids = self._context.transfers.get_active_series(patient_key)
        cutoff_time = self._database.clock.get_time() - _PREPROCESSING_WINDOW_SECONDS
        for candidate in candidates:
            route = candidate.route
            if candidate.state != CaseState.WAITING or not self._has_capacity(route.workflow):
                continue
            for role in Role:
                series = candidate.get_series(role)
                if not (series and series.stack) or series.uid in arriving_uids or series.last_received <= cutoff_time:
                    continue
                series_input = SeriesInput.from_candidate(candidate, role)
                if series_input.structure_set_paths or not series_input.roi_patterns:
                    self._get_pool(route.workflow).prepare_series(route, series_input)

    def _submit_task(self, case_id: int, job: Job, *, is_report: bool) -> None:
        workflow_name = job.route.workflow
        executor = self._executors_by_workflow[workflow_name]
        future = executor.submit(_run_task, self._get_pool(workflow_name), job, is_report)
        future.add_done_callback(lambda _: self._context.scheduler_wakeup.set())
        self._running_tasks[case_id] = _RunningTask(job, future, is_report)

    def _is_key_running(self, case: Case) -> bool:
        """Return whether another version of `case` is being computed, whose version number is not final yet."""
        return any(other.key == case.key for other in self._cases.list_by_state(CaseState.RUNNING))

    def _get_queued_case(self, case_id: int) -> Case | None:
        """Return the case if it is still queued after a match with the newest instances."""
        try:
            case = self._cases.get_case(case_id)
            if case.state != CaseState.QUEUED or self._is_key_running(case):
                return None
            self._match_patient(case.patient_key)
            case = self._cases.get_case(case_id)
        except CaseNotFoundError:  # matching has dropped it
            return None
        return case if case.state == CaseState.QUEUED else None

    def _start_case(self, case_id: int) -> None:
        with self._database.transaction():
            case = self._get_queued_case(case_id)
            if case is None:
                return
            candidate = restore_candidate(self._context, case)
            if candidate is None:
                self._cases.apply_event(case, CaseEvent.FAIL, _MISSING_INPUTS_REASON)
                return
            directory_name = f"{case.id}-{secrets.token_hex(4)}"
            job = create_job(self._context, case, candidate, directory_name, self._cases.get_next_version(case))
            self._database.directories.register_result(directory_name, case.id)
            self._cases.apply_event(
                case,
                CaseEvent.START,
                "computing",
                directory_name=directory_name,
                version=job.version,
                attempt_count=case.attempt_count + 1,
                report_status=None,
            )
            pairing = Pairing(
                route_name=case.route_name,
                fixed_uid=candidate.fixed.uid,
                frame_of_reference_uid=candidate.fixed.header.frame_of_reference_uid,
                moving_uid=case.inputs.series_uids[Role.MOVING],
            )
            self._database.pairings.add_pairing(case.patient_key, pairing)
        self._submit_task(case.id, job, is_report=False)

    def _finish_case(self, case_id: int, task: _RunningTask) -> None:
        """Record the result, with the whole outbox, in one transaction."""
        with self._database.transaction():
            patient_key = self._cases.get_case(case_id).patient_key  # empty after a purge
            if patient_key:
                self._match_patient(patient_key)  # images that arrived during the task supersede the case
            case = self._cases.get_case(case_id)
            if case.state == CaseState.RUNNING:
                if (error := task.future.exception()) is not None:
                    self._record_failure(case, error)
                else:
                    self._record_result(case, task.job, task.future.result())
            if patient_key:
                self._database.match_queue.schedule_matching(patient_key)  # new contours need a follow-up case

    def _record_failure(self, case: Case, error: BaseException) -> None:
        event = CaseEvent.FAIL
        reason = _format_failure(error)
        if _is_retryable(error):
            reason += f" (attempt {case.attempt_count})"
            if case.attempt_count < self._context.config.workers.max_attempts:
                event = CaseEvent.QUEUE
        self._cases.apply_event(case, event, reason)

    def _record_result(self, case: Case, job: Job, output: _TaskOutput) -> None:
        result = output.result
        assert result is not None
        self._cases.update_case(
            case, quality_json=result.quality_json, outcome=result.outcome, report_status=REPORT_DUE
        )
        self._context.counters.results.labels(result.verdict).inc()
        if result.verdict == Verdict.HELD:
            self._cases.apply_event(case, CaseEvent.HOLD, result.reason)
            return
        self._cases.apply_event(case, CaseEvent.SEND, result.reason, alert=result.verdict != Verdict.PASSED)
        route = self._context.config.get_route(case.route_name) or job.route  # a reload may have renamed its peers
        self._database.outbox.enqueue_outputs(case, result, route.send, output.checksums)
        self._database.outbox.finalize_case_delivery(case.id)

    def _start_report(self, case: Case) -> None:
        candidate = restore_candidate(self._context, case)
        if candidate is None:
            self._record_report(case.id, _MISSING_INPUTS_REASON)
            return
        job = create_job(self._context, case, candidate, str(case.directory_name), case.version)
        self._submit_task(case.id, job, is_report=True)

    def _finish_report(self, case_id: int, task: _RunningTask) -> None:
        error = task.future.exception()
        if error is None:
            checksum = task.future.result().checksums.get(task.job.output_directory / REPORT_INSTANCE_FILE)
            self._record_report(case_id, None, checksum)
            return
        self._report_attempt_counts[case_id] += 1
        has_attempts_left = self._report_attempt_counts[case_id] < self._context.config.workers.max_attempts
        if not (_is_retryable(error) and has_attempts_left):  # otherwise the report remains due
            self._record_report(case_id, _format_failure(error))

    def _record_report(self, case_id: int, failure_cause: str | None, checksum: str | None = None) -> None:
        self._report_attempt_counts.pop(case_id, None)
        failure_reason = f"the report could not be written: {failure_cause}" if failure_cause else None
        with self._database.transaction():
            case = self._cases.get_case(case_id)
            if not case.is_report_due:
                return
            self._database.outbox.record_report_result(case, failure_reason, checksum)
            if failure_reason and case.state != CaseState.SUPERSEDED:
                self._database.audit.record_event("no report", failure_reason, case_id, alert=True)
