"""A node with a fake clock and an instant worker, and the data of one patient, for the state machine."""

import json
from concurrent.futures import Future
from dataclasses import dataclass
from io import BytesIO

from pydicom import dcmread
from pydicom.uid import EncapsulatedPDFStorage

from daemon.domain.job import REPORT_INSTANCE_FILE, REPORT_OUTPUT, JobResult
from daemon.workers.errors import CaseFailedError
from dicom_io.readers.files import read_header
from dicom_io.readers.headers import Header
from dicom_io.writers.datasets import generate_uid
from dicom_io.writers.files import InstanceFile
from dicom_io.writers.phantom import create_study
from pipeline.core.stage import Stage
from pipeline.quality.checks import Verdict
from tests.support.dicom_files import list_dicom_files
from tests.support.scheduler_harness import SchedulerHarness
from tests.support.series_factory import SeriesFactory, create_random_volume

SLICE_COUNT = 6
IMAGE_NAMES = ("ct", "old_mr", "new_mr", "tied_mr", "replan_ct")
CONTOUR_NAMES = ("ct_contours", "mr_contours_a", "mr_contours_b")


@dataclass(frozen=True)
class EncodedInstance:
    """The content of a file, and its header."""

    content: bytes
    header: Header


def _encode_instance(path, patient_id, roi_name):
    dataset = dcmread(path)
    dataset.PatientID = patient_id
    for roi in dataset.get("StructureSetROISequence", ()):
        roi.ROIName = roi_name
    buffer = BytesIO()
    dataset.save_as(buffer)
    return EncodedInstance(buffer.getvalue(), read_header(BytesIO(buffer.getvalue())))


def create_patient_instances(directory):
    """Return the instances of each series by name, with the PatientID P1 and then with the PatientID P2.

    `tied_mr` ranks equal to `new_mr` and has another PatientName. The two MR contours share their UID.
    """
    factory = SeriesFactory(directory)
    volume = create_random_volume(SLICE_COUNT)
    new_study = create_study("P1", days_ago=1)
    paths = {
        "ct": factory.write_series("CT", volume=volume),
        "old_mr": factory.write_series("T2", volume=volume),
        "new_mr": factory.write_series("T2", new_study, volume),
        "tied_mr": factory.write_series("T2", new_study, volume, PatientName="Other^Name"),
        "replan_ct": factory.write_series("CT", create_study("P1"), volume),
    }
    paths["ct_contours"] = factory.write_structure_set(paths["ct"])
    paths["mr_contours_a"] = paths["mr_contours_b"] = factory.write_structure_set(paths["old_mr"])
    return [
        {
            name: [_encode_instance(file, patient_id, name) for file in list_dicom_files(path)]
            for name, path in paths.items()
        }
        for patient_id in ("P1", "P2")
    ]


class ManualExecutor:
    """Replaces a thread pool. `pending_tasks` is shared, and a task runs when its caller decides."""

    def __init__(self, pending_tasks):
        self._pending_tasks = pending_tasks

    def submit(self, function, *arguments):
        """Implement `Executor.submit`."""
        future = Future()

        def run_task():
            try:
                future.set_result(function(*arguments))
            except CaseFailedError as error:
                future.set_exception(error)

        self._pending_tasks.append(run_task)
        return future


class SimulatedNode(SchedulerHarness):
    """A harness whose time advances only by `now`, and whose results are empty files."""

    def __init__(self, directory):
        super().__init__(directory, quiet_time="30s")
        self.now = self.database.clock.get_time()
        self.database.clock.get_time = self._get_time
        self.jobs_by_uid = {}  # by the SOPInstanceUID of each result
        self.verdicts = {}  # by output directory

    def _get_time(self):
        self.now += 1e-4
        return self.now

    def process_job(self, job):
        """Implement `WorkerPool.process_job`."""
        directory = job.output_directory
        directory.mkdir(exist_ok=True)
        if self.worker_outcome == "crash":
            raise CaseFailedError("the worker died", is_retryable=True)
        quality_json = json.dumps({"figures": {}})
        if self.worker_outcome == "held" and getattr(job, "release", None) is None:
            self.verdicts[directory] = Verdict.HELD
            return JobResult(Verdict.HELD, "a check failed", quality_json=quality_json)
        self.verdicts[directory] = Verdict.PASSED
        files = {}
        for output, file_name in (("structures", "structures.dcm"), (REPORT_OUTPUT, REPORT_INSTANCE_FILE)):
            instance = InstanceFile(directory / file_name, EncapsulatedPDFStorage, generate_uid(), "1.2.3")
            instance.path.touch()
            self.jobs_by_uid[instance.sop_instance_uid] = job
            files[output] = [instance]
        return JobResult(Verdict.PASSED, "all checks passed", Stage.DEFORMABLE, files, quality_json)

    def write_report(self, job, keep_view):
        """Implement `WorkerPool.write_report`. `process_job` has written the file."""
