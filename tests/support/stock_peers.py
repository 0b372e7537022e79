"""Peers on unpatched pynetdicom that can be slow, silent or refusing, and the node's listener without a node."""

import threading
import time
from contextlib import contextmanager
from socketserver import BaseServer

from pydicom import uid
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, build_context, build_role, evt
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance
from pynetdicom.transport import ThreadedAssociationServer

from daemon.services.storage_scp import StorageSCP
from daemon.tools.mock_peers import LOOPBACK_HOST
from dicom_io.net.query_retrieve_scu import FIND_SOP_CLASS, RETRIEVE_SOP_CLASSES
from dicom_io.writers.datasets import create_dataset
from tests.support.waiting import wait_until

PENDING = 0xFF00
_UNABLE_TO_PROCESS = 0xC000
_MAX_SILENCE_SECONDS = 30
_KEYWORDS_BY_LEVEL = {
    "STUDY": ("StudyInstanceUID", "PatientID", "StudyDate"),
    "SERIES": ("SeriesInstanceUID", "Modality"),
    "IMAGE": ("SOPInstanceUID", "SOPClassUID"),
}


@contextmanager
def run_listener(context):
    """Run the Storage SCP of `context` on its configured port."""
    scp = StorageSCP(context)
    (listener,) = scp.open_listeners()
    listener.start_thread()
    try:
        yield
    finally:
        listener.request_stop()
        listener.join_thread(time.monotonic() + 10)
        scp.close_listeners()
        wait_until(lambda: not scp.active_associations, 30)


def _associate_with_node(ae_title, port, contexts, **options):
    association = AE(ae_title).associate(LOOPBACK_HOST, port, contexts, ae_title="REGFUSE", **options)
    # On a busy machine, pynetdicom's reactor can take and drop a response. The node sends no requests here.
    take_message = association.dimse.get_msg
    association.dimse.get_msg = lambda block=False: take_message(block) if block else (None, None)
    return association


class _StockPeer:
    def __init__(self, application_entity, handlers):
        self._application_entity = application_entity
        self._closed = threading.Event()
        self._server = application_entity.make_server(
            (LOOPBACK_HOST, 0), evt_handlers=handlers, server_class=ThreadedAssociationServer
        )
        self.port = self._server.server_address[1]
        # The server of `start_server` takes 0.5 s to stop.
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def _wait_until_closed(self):
        self._closed.wait(_MAX_SILENCE_SECONDS)

    def close(self):
        self._closed.set()
        BaseServer.shutdown(self._server)
        self._server.server_close()
        self._application_entity.shutdown()


class StockPacs(_StockPeer):
    """A Query/Retrieve SCP that does not transcode, and sends no pending responses during a C-MOVE.

    `faults` maps a SeriesInstanceUID to "fail", "abort" or "silence", which replaces the last instance of the series.
    """

    def __init__(self, datasets=()):
        self.datasets = list(datasets)
        self.faults = {}
        self.on_fault = lambda: None
        self.node_port = None
        self.seconds_per_instance = 0
        self.returns_sop_class = True
        self.requested_series_uids = []
        application_entity = AE("PACS")
        for sop_class in (FIND_SOP_CLASS, *RETRIEVE_SOP_CLASSES.values()):
            application_entity.add_supported_context(sop_class)
        for sop_class in (uid.MRImageStorage, uid.RawDataStorage):
            application_entity.add_supported_context(sop_class, ALL_TRANSFER_SYNTAXES, scu_role=False, scp_role=True)
        handlers = [
            (evt.EVT_C_FIND, self._handle_c_find),
            (evt.EVT_C_GET, self._handle_c_get),
            (evt.EVT_C_MOVE, self._handle_c_move),
        ]
        super().__init__(application_entity, handlers)

    def _find_datasets(self, query):
        keywords = [keyword for keyword in ("StudyInstanceUID", "SeriesInstanceUID") if query.get(keyword)]
        return [
            dataset
            for dataset in self.datasets
            if all(dataset.get(keyword) == query.get(keyword) for keyword in keywords)
        ]

    def _handle_c_find(self, event):
        keywords = _KEYWORDS_BY_LEVEL[event.identifier.QueryRetrieveLevel]
        matches = {dataset.get(keywords[0]): dataset for dataset in self._find_datasets(event.identifier)}
        for dataset in matches.values():
            values = {keyword: dataset.get(keyword) for keyword in keywords}
            if not self.returns_sop_class:
                values.pop("SOPClassUID", None)
            yield PENDING, create_dataset(**values)

    def _start_retrieve(self, event):
        series_uid = event.identifier.SeriesInstanceUID
        self.requested_series_uids.append(series_uid)
        return self._find_datasets(event.identifier), self.faults.get(series_uid)

    def _inject_fault(self, event, fault):
        self.on_fault()
        if fault == "abort":
            event.assoc.abort()
        elif fault == "silence":
            self._wait_until_closed()
        return _UNABLE_TO_PROCESS, None

    def _handle_c_get(self, event):
        datasets, fault = self._start_retrieve(event)
        yield len(datasets)
        for dataset in datasets[:-1]:
            yield PENDING, dataset
        yield self._inject_fault(event, fault) if fault else (PENDING, datasets[-1])

    def _handle_c_move(self, event):
        """Do the sub-operations here, because pynetdicom would send a pending response after each of its own."""
        datasets, fault = self._start_retrieve(event)
        if self.node_port:
            self._send_datasets(datasets[:-1] if fault else datasets)
        if fault:
            self._inject_fault(event, fault)
            yield None, None  # gives the status Move Destination Unknown
        else:
            yield LOOPBACK_HOST, self.node_port or self.port
            yield 0  # gives a success without further sub-operations

    def _send_datasets(self, datasets):
        pairs = {(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID) for dataset in datasets}
        association = _associate_with_node("PACS", self.node_port, [build_context(*pair) for pair in pairs])
        for dataset in datasets:
            time.sleep(self.seconds_per_instance)
            association.send_c_store(dataset)
        association.release()


class StockArchive(_StockPeer):
    """A Storage and Storage Commitment SCP that reports only when `send_report` is called.

    `store_status` and `action_status` are the statuses of its responses. With None, it does not respond.
    """

    def __init__(self):
        self.store_status = 0
        self.action_status = 0
        self.received_uids = []
        self.commitment_requests = []
        application_entity = AE("TPS")
        application_entity.add_supported_context(uid.EncapsulatedPDFStorage)
        application_entity.add_supported_context(StorageCommitmentPushModel)
        handlers = [(evt.EVT_C_STORE, self._handle_c_store), (evt.EVT_N_ACTION, self._handle_n_action)]
        super().__init__(application_entity, handlers)

    def _handle_c_store(self, event):
        self.received_uids.append(event.request.AffectedSOPInstanceUID)
        if self.store_status is None:
            self._wait_until_closed()
        return self.store_status or 0

    def _handle_n_action(self, event):
        self.commitment_requests.append(event.action_information)
        if self.action_status is None:
            self._wait_until_closed()
        return self.action_status or 0, None

    def send_report(self, request, node_port, failure_reason=None):
        """Report on a new association that all instances of `request` are committed, or have failed."""
        items = [
            create_dataset(
                ReferencedSOPClassUID=item.ReferencedSOPClassUID, ReferencedSOPInstanceUID=item.ReferencedSOPInstanceUID
            )
            for item in request.ReferencedSOPSequence
        ]
        report = create_dataset(TransactionUID=request.TransactionUID)
        if failure_reason is None:
            report.ReferencedSOPSequence = items
        else:
            for item in items:
                item.FailureReason = failure_reason
            report.FailedSOPSequence = items
        roles = [build_role(StorageCommitmentPushModel, scp_role=True)]
        association = _associate_with_node("TPS", node_port, [build_context(StorageCommitmentPushModel)], ext_neg=roles)
        event_type = 1 if failure_reason is None else 2
        status, _ = association.send_n_event_report(
            report, event_type, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
        )
        association.release()
        assert status.Status == 0
