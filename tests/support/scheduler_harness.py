"""A real database and scheduler, with a fake worker pool and without a network."""

import json
import time
from io import BytesIO
from types import SimpleNamespace

from pydicom.uid import EncapsulatedPDFStorage

from daemon.cases.actions import CaseActions
from daemon.cases.purge import purge_patient
from daemon.cases.renames import adopt_config
from daemon.database.node_database import NodeDatabase
from daemon.domain.enums import DeliveryState
from daemon.domain.job import REPORT_INSTANCE_FILE, REPORT_OUTPUT, JobResult
from daemon.services.context import NodeContext
from daemon.services.scheduler import Scheduler
from daemon.services.storage_scp import handle_c_store
from daemon.workers.errors import CaseFailedError
from daemon.workflows.registry import validate_config
from dicom_io.readers.files import read_header
from dicom_io.writers.datasets import create_dataset, generate_uid
from dicom_io.writers.files import InstanceFile, save_instance
from pipeline.core.stage import Stage
from pipeline.quality.checks import Verdict
from tests.support.config import create_config_values
from tests.support.dicom_files import list_dicom_files
from tests.support.node_process import NodeProcess

USER = "physicist"
SECONDS_PER_DAY = 86400
_RESULT_SERIES_UID = "1.2.3"


def _write_result_instance(path, sop_instance_uid):
    dataset = create_dataset(
        SOPClassUID=EncapsulatedPDFStorage,
        SOPInstanceUID=sop_instance_uid,
        SeriesInstanceUID=_RESULT_SERIES_UID,
        StudyInstanceUID="1.2",
        EncapsulatedDocument=bytes(100),
    )
    return save_instance(dataset, path)


class FakeAssociation:
    """Stands for an incoming association."""

    is_established = True


class SchedulerHarness:
    """Runs cases through the scheduler, and acts as its worker pool. A passed case has two instances and a report.

    `worker_outcome` is "passed", "held" or "crash". `on_process` and `on_report` are called in the worker's thread,
    before it writes anything. `jobs` lists the jobs that were processed.
    """

    is_healthy = True

    def __init__(self, directory, quiet_time="0", tps_port=1):
        values = create_config_values(tps_port)
        (route,) = values["routes"]
        route["quiet"] = quiet_time
        route["inputs"]["dose"] = {}
        self.config_values = values
        self.config = validate_config(values, directory)
        self.database = NodeDatabase(self.config.node.data_directory, create=True)
        self.jobs = []
        self.worker_outcome = "passed"
        self.on_process = lambda: None
        self.on_report = lambda: None
        self._directory = directory
        self._report_uids = {}  # by output directory
        self.restart_scheduler()

    @property
    def actions(self):
        """The actions of `USER`."""
        return CaseActions(self.database, self.config, USER)

    def reload_config(self):
        """Bring the edited `config_values` into use."""
        self.config = validate_config(self.config_values, self._directory)
        adopt_config(self.database, self.config)
        self.context.config = self.config

    def restart_scheduler(self):
        """Replace the scheduler, as a restart of the node does."""
        self.context = NodeContext(self.config, self.database)
        self.scheduler = Scheduler(
            self.context, get_pool=lambda _: self, on_retrieve_requests=lambda *_: None, on_outbox_change=lambda: None
        )

    def prepare_series(self, route, series_input):
        """Implement `WorkerPool.prepare_series`."""

    def process_job(self, job):
        """Implement `WorkerPool.process_job`."""
        self.jobs.append(job)
        self.on_process()
        directory = job.output_directory
        directory.mkdir()
        if self.worker_outcome == "crash":
            raise CaseFailedError("the worker died", is_retryable=True)
        is_released = getattr(job, "release", None) is not None
        if self.worker_outcome == "held" and not is_released:
            return JobResult(Verdict.HELD, "a check failed", quality_json=json.dumps({"figures": {}}))
        instances = [_write_result_instance(directory / f"{index}.dcm", generate_uid()) for index in range(2)]
        report_uid = generate_uid()
        self._report_uids[directory] = report_uid
        report = InstanceFile(directory / REPORT_INSTANCE_FILE, EncapsulatedPDFStorage, report_uid, _RESULT_SERIES_UID)
        reason = "all checks passed"
        files = {"structures": instances, REPORT_OUTPUT: [report]}
        return JobResult(Verdict.PASSED, reason, Stage.DEFORMABLE, files, json.dumps({"reason": reason}))

    def write_report(self, job, keep_view):
        """Implement `WorkerPool.write_report`."""
        self.on_report()
        report_uid = self._report_uids.get(job.output_directory) or generate_uid()  # a held case has reserved none
        _write_result_instance(job.output_directory / REPORT_INSTANCE_FILE, report_uid)

    def store_files(self, *paths):
        """Store DICOM files, or directories of them, as from the peer ct-sim. Return the outcome of each file."""
        return [self.database.spool.store_instance(path.read_bytes(), "ct-sim") for path in list_dicom_files(*paths)]

    def receive_content(self, association, content, header, sender="ct-sim"):
        """Pass one instance to the C-STORE handler. Return whether it was acknowledged."""
        request = SimpleNamespace(
            AffectedSOPClassUID=header.sop_class_uid, AffectedSOPInstanceUID=header.sop_instance_uid
        )
        event = SimpleNamespace(assoc=association, request=request, encoded_dataset=lambda: content)
        memory = SimpleNamespace(release_instance=lambda: None)
        return isinstance(handle_c_store(event, self.context, sender, memory), int)

    def receive_files(self, *paths, association=None):
        """Receive files on `association`, or on a new one. Return the association, which remains open."""
        association = association or FakeAssociation()
        for path in list_dicom_files(*paths):
            content = path.read_bytes()
            self.receive_content(association, content, read_header(BytesIO(content)))
        return association

    def close_association(self, association, *, is_aborted=False):
        """Release or abort an association."""
        if not is_aborted:
            self.context.transfers.end_transfer(association)
        association.is_established = False

    def list_alerts(self):
        """Return the text of each alert."""
        return [entry.detail for entry in self.database.audit.list_pending_alerts()]

    def run_until_idle(self):
        """Poll the scheduler until nothing is running or due. Return (state, version) of each case, oldest first."""
        self.scheduler.poll_once()
        while self.scheduler.is_busy or self.database.match_queue.list_due_patients(self.database.clock.get_time()):
            time.sleep(0.005)
            self.scheduler.poll_once()
        return [(case.state, case.version) for case in reversed(self.database.cases.search_cases(99))]

    def deliver_next_job(self, state=DeliveryState.SENT, count=None, destination="tps"):
        """Give `state` to the deliveries of the next send job of a peer, or to the first `count` of them."""
        send_job = self.database.outbox.get_next_send_job(destination)
        for delivery in send_job.deliveries[:count]:
            self.database.outbox.set_delivery_state(delivery, state)
        self.database.outbox.finalize_case_delivery(send_job.case_id)

    def list_delivery_uids(self, case_id):
        """Return the SOPInstanceUID of each delivery of a case."""
        return [delivery.sop_instance_uid for delivery in self.database.outbox.list_deliveries(case_id)]

    def list_delivery_states(self, case_id):
        """Return the state of each delivery of a case."""
        return [delivery.state for delivery in self.database.outbox.list_deliveries(case_id)]

    def purge_patient(self, patient_key):
        """Purge a patient as `USER`."""
        return purge_patient(self.database, patient_key, USER)

    def run_command(self, *arguments):
        """Run the command line on the data directory of the harness."""
        return NodeProcess(self._directory, create_config_values(1)).run_command(*arguments)

    def close(self):
        """Close the database."""
        self.database.close()
