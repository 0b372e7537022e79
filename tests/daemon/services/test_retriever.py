"""Retrieval of missing MR series by C-GET and C-MOVE, from stock pynetdicom and from Orthanc."""

import time
from contextlib import closing, contextmanager
from copy import deepcopy
from io import BytesIO

import pytest
from pydicom import dcmread, uid

from daemon.cases.purge import purge_patient
from daemon.database.node_database import NodeDatabase
from daemon.domain.identity import get_patient_key
from daemon.matching.matcher import match_series
from daemon.services.context import NodeContext
from daemon.services.retriever import Retriever
from daemon.tools.mock_peers import LOOPBACK_HOST, find_free_port
from daemon.workflows.registry import validate_config
from dicom_io.readers.files import read_header
from dicom_io.writers.datasets import generate_uid
from dicom_io.writers.phantom import create_study
from tests.support.config import create_config_values
from tests.support.dicom_files import list_dicom_files
from tests.support.programs import start_orthanc
from tests.support.stock_peers import StockPacs, run_listener

SLICE_COUNT = 8
SIEMENS_CSA_NON_IMAGE = "1.3.12.2.1107.5.9.1"


class RetrieverHarness:
    """A database that holds a CT series, and a retriever that has the request for its MR series."""

    def __init__(self, context, ct_paths):
        self.database = context.database
        self.node_port = context.config.node.port
        self.patient_key = get_patient_key(read_header(ct_paths[0]).patient)
        for path in ct_paths:
            self.database.spool.store_instance(path.read_bytes(), "ct-sim")
        self.retriever = Retriever(context)
        patient_series = self.database.series.list_by_patient(self.patient_key)
        (request,) = match_series(patient_series, context.config.routes).retrieve_requests
        self.retriever.set_requests(self.patient_key, [request])

    def retrieve_series(self):
        """Run the retriever once, and return the MR series that are then stored, by UID."""
        self.retriever.poll_once()
        assert [alert for alert in self.database.audit.list_pending_alerts() if alert.event == "fault"] == []
        patient_series = self.database.series.list_by_patient(self.patient_key)
        return {series.uid: series for series in patient_series if series.header.modality == "MR"}


@pytest.fixture
def open_harness(tmp_path, series_factory):
    @contextmanager
    def open_harness(pacs_port, method="get", **node_values):
        values = create_config_values(tps_port=1)
        values["node"] |= node_values
        values["peers"]["pacs"] = {"ae_title": "PACS", "host": LOOPBACK_HOST, "port": pacs_port}
        fetch = {"peer": "pacs", "method": method, "every": "0"}
        values["routes"][0]["inputs"]["moving"] = {"modality": "MR", "fetch": fetch}
        config = validate_config(values, tmp_path)
        with closing(NodeDatabase(config.node.data_directory, create=True)) as database:
            context = NodeContext(config, database)
            with run_listener(context):
                yield RetrieverHarness(context, list_dicom_files(series_factory.write_series("CT")))

    return open_harness


@pytest.fixture
def create_series(series_factory):
    def create_series(*arguments, **attributes):
        return [dcmread(path) for path in list_dicom_files(series_factory.write_series(*arguments, **attributes))]

    return create_series


@pytest.fixture
def pacs(create_series):
    """A PACS with one T2 series."""
    with closing(StockPacs(create_series("T2"))) as pacs:
        yield pacs


def create_non_image(image, sop_class_uid, series_uid=None):
    dataset = deepcopy(image)
    del dataset.PixelData
    dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = sop_class_uid
    dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = generate_uid()
    dataset.SeriesInstanceUID = series_uid or image.SeriesInstanceUID
    return dataset


def assert_complete(series):
    assert series.incomplete_reason is None
    assert len(series.stack.slices) == SLICE_COUNT


def test_a_missing_series_is_retrieved_once(open_harness, pacs):
    with open_harness(pacs.port) as harness:
        harness.retrieve_series()
        (series,) = harness.retrieve_series().values()
    assert_complete(series)
    assert series.senders == {"pacs"}
    assert pacs.requested_series_uids == [series.uid]


def test_a_study_with_another_patient_id_is_not_retrieved(open_harness, pacs):
    for dataset in pacs.datasets:
        dataset.PatientID = "OTHER"
    with open_harness(pacs.port) as harness:
        assert harness.retrieve_series() == {}
    assert pacs.requested_series_uids == []


@pytest.mark.integration
def test_a_c_move_without_pending_responses_outlasts_the_timeout_while_instances_arrive(open_harness, pacs):
    pacs.seconds_per_instance = 0.4
    with open_harness(pacs.port, "move", network_timeout="2s") as harness:
        pacs.node_port = harness.node_port
        start_time = time.monotonic()
        (series,) = harness.retrieve_series().values()
        assert time.monotonic() - start_time > 3
    assert_complete(series)


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("get", "fail", "failed with status 0xC000 (Unable to Process)"),
        ("get", "abort", "timed out or was aborted"),
        ("move", "fail", "failed with status 0xA801 (Move Destination Unknown)"),
        pytest.param("move", "silence", "timed out or was aborted", marks=pytest.mark.integration),
    ],
)
def test_a_partly_retrieved_series_is_kept_as_incomplete_and_does_not_block_the_next_series(
    open_harness, pacs, create_series, caplog, method, fault, message
):
    failing_uid = pacs.datasets[0].SeriesInstanceUID
    pacs.faults[failing_uid] = fault
    pacs.datasets += create_series("T1")
    with open_harness(pacs.port, method, network_timeout="2s" if fault == "silence" else "60s") as harness:
        pacs.node_port = harness.node_port
        series_by_uid = harness.retrieve_series()
        assert len(series_by_uid[failing_uid].instances) == SLICE_COUNT - 1
        assert series_by_uid[failing_uid].incomplete_reason
        assert_complete(series_by_uid[pacs.datasets[-1].SeriesInstanceUID])
        assert message.lower() in caplog.text.lower()
        pacs.faults.clear()
        assert_complete(harness.retrieve_series()[failing_uid])


@pytest.mark.parametrize("method", ["get", "move"])
def test_the_database_that_a_kill_during_a_retrieve_would_leave_has_an_incomplete_series(open_harness, pacs, method):
    series_uid = pacs.datasets[0].SeriesInstanceUID
    pacs.faults[series_uid] = "fail"
    series_by_uid = {}

    def read_stored_series():
        with closing(NodeDatabase(harness.database.data_directory)) as database:
            series_by_uid.update(
                {series.uid: series for series in database.series.list_by_patient(harness.patient_key)}
            )

    pacs.on_fault = read_stored_series
    with open_harness(pacs.port, method) as harness:
        pacs.node_port = harness.node_port
        harness.retrieve_series()
    assert len(series_by_uid[series_uid].instances) == SLICE_COUNT - 1
    assert series_by_uid[series_uid].incomplete_reason


def test_a_successful_c_move_whose_instances_do_not_arrive_does_not_complete_a_series(open_harness, pacs, caplog):
    series_uid = pacs.datasets[0].SeriesInstanceUID
    pacs.faults[series_uid] = "fail"
    with open_harness(pacs.port, "move") as harness:
        pacs.node_port = harness.node_port
        harness.retrieve_series()
        pacs.faults.clear()
        pacs.node_port = None
        assert harness.retrieve_series()[series_uid].incomplete_reason
    assert "did not send 1 of the 8 instances" in caplog.text


@pytest.mark.parametrize("is_purged", [False, True])
def test_a_failed_series_is_requested_again_after_another_satisfies_the_request_unless_purged(
    open_harness, pacs, is_purged
):
    series_uid = pacs.datasets[0].SeriesInstanceUID
    pacs.faults[series_uid] = "fail"
    with open_harness(pacs.port) as harness:
        harness.retrieve_series()
        harness.retriever.set_requests(harness.patient_key, [])
        if is_purged:
            purge_patient(harness.database, harness.patient_key, "physicist")
        harness.retrieve_series()
    assert len(pacs.requested_series_uids) == (1 if is_purged else 2)


@pytest.mark.parametrize("sop_class_uid", [uid.RawDataStorage, SIEMENS_CSA_NON_IMAGE])
def test_a_non_image_instance_does_not_make_its_series_incomplete(open_harness, pacs, sop_class_uid):
    pacs.datasets.insert(3, create_non_image(pacs.datasets[0], sop_class_uid))
    with open_harness(pacs.port) as harness:
        harness.retrieve_series()
        (series,) = harness.retrieve_series().values()
    assert_complete(series)
    assert pacs.requested_series_uids == [series.uid]


def test_a_missing_instance_of_an_unknown_sop_class_makes_its_series_incomplete(open_harness, pacs):
    pacs.datasets.append(create_non_image(pacs.datasets[0], SIEMENS_CSA_NON_IMAGE))
    pacs.returns_sop_class = False
    with open_harness(pacs.port) as harness:
        (series,) = harness.retrieve_series().values()
    assert series.incomplete_reason


def test_a_spectroscopy_series_that_cannot_be_sent_does_not_block_the_images(open_harness, pacs):
    pacs.datasets.insert(0, create_non_image(pacs.datasets[0], uid.MRSpectroscopyStorage, generate_uid()))
    with open_harness(pacs.port) as harness:
        (series,) = harness.retrieve_series().values()
    assert_complete(series)
    assert len(pacs.requested_series_uids) == 2


def test_every_study_in_the_time_window_is_retrieved_in_its_stored_transfer_syntax(open_harness, pacs, create_series):
    for dataset in pacs.datasets:
        dataset.compress(uid.RLELossless, generate_instance_uid=False)
    pacs.datasets += create_series("T2", create_study("P1", days_ago=1), BodyPartExamined="LSPINE")
    with open_harness(pacs.port) as harness:
        series_by_uid = harness.retrieve_series()
    assert [series_by_uid[uid].tags["BodyPartExamined"] for uid in pacs.requested_series_uids] == ["LSPINE", "HEAD"]
    for series in series_by_uid.values():
        assert_complete(series)


@pytest.mark.integration
@pytest.mark.parametrize("method", ["get", "move"])
def test_orthanc_without_transcoding_sends_an_older_compressed_series_that_has_non_image_instances(
    tmp_path, open_harness, create_series, method
):
    head_images = create_series("T1")
    datasets = [
        create_non_image(head_images[0], uid.MRSpectroscopyStorage, generate_uid()),
        create_non_image(head_images[0], uid.RawDataStorage),
        *head_images,
        *create_series("T2", create_study("P1", days_ago=1), BodyPartExamined="LSPINE"),
    ]
    for dataset in head_images:
        dataset.compress(uid.JPEGLSLossless, generate_instance_uid=False)
    dicom_port = find_free_port()
    with open_harness(dicom_port, method) as harness:
        settings = {
            "DicomModalities": {"regfuse": ["REGFUSE", LOOPBACK_HOST, harness.node_port]},
            "TranscodeDicomProtocol": False,
            "SyncStorageArea": False,
        }
        with start_orthanc(tmp_path / "pacs", dicom_port, find_free_port(), **settings) as orthanc:
            for dataset in datasets:
                buffer = BytesIO()
                dataset.save_as(buffer)
                orthanc.post("/instances", content=buffer.getvalue()).raise_for_status()
            series_by_uid = harness.retrieve_series()
    head_series = series_by_uid[head_images[0].SeriesInstanceUID]
    assert_complete(head_series)
    assert_complete(series_by_uid[datasets[-1].SeriesInstanceUID])
    transfer_syntaxes = {dcmread(instance.path).file_meta.TransferSyntaxUID for instance in head_series.instances}
    assert uid.JPEGLSLossless in transfer_syntaxes
