"""A mock treatment planning system (Storage SCP) and a mock scanner (Storage SCU) on the loopback interface."""

import socket
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pydicom import Dataset, dcmread
from pynetdicom import AE, StoragePresentationContexts, evt
from pynetdicom.events import Event
from pynetdicom.sop_class import Verification

from dicom_io.net.pynetdicom_patches import patch_association
from dicom_io.net.settings import MAX_PDU_BYTES
from dicom_io.net.status import StoreStatus

LOOPBACK_HOST = "127.0.0.1"


def find_free_port() -> int:
    """Return a loopback port that is not in use at this moment."""
    with socket.create_server((LOOPBACK_HOST, 0)) as listener:
        return listener.getsockname()[1]


def _disable_nagle_algorithm(event: Event) -> None:
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class MockTps:
    """A Storage SCP that writes each instance to `output_directory`, and listens while used as a context manager.

    It runs unpatched pynetdicom, so that it is a peer independent of the node's network code.
    """

    def __init__(
        self, output_directory: Path, port: int | None = None, refused_sop_classes: Iterable[str] = ()
    ) -> None:
        self.output_directory = output_directory
        self.port = port or find_free_port()
        self.received_paths: list[Path] = []
        self._refused_sop_classes = set(refused_sop_classes)
        self._lock = threading.Lock()
        output_directory.mkdir(parents=True, exist_ok=True)

    def handle_c_store(self, event: Event) -> int:
        """Write the instance as it was encoded, and return the status for the response."""
        with self._lock:
            path = self.output_directory / f"{len(self.received_paths):06}.dcm"
            path.write_bytes(event.encoded_dataset())
            self.received_paths.append(path)
        return StoreStatus.SUCCESS

    def __enter__(self) -> Self:
        self._ae = AE("TPS")
        self._ae.maximum_pdu_size = MAX_PDU_BYTES
        sop_classes = {Verification, *(str(context.abstract_syntax) for context in StoragePresentationContexts)}
        for sop_class in sop_classes - self._refused_sop_classes:
            self._ae.add_supported_context(sop_class)
        handlers: Any = [(evt.EVT_C_STORE, self.handle_c_store), (evt.EVT_CONN_OPEN, _disable_nagle_algorithm)]
        self._ae.start_server((LOOPBACK_HOST, self.port), block=False, evt_handlers=handlers)
        return self

    def __exit__(self, *_: object) -> None:
        self._ae.shutdown()


def send_instances(
    instances: Iterable[Path | Dataset], port: int, calling_ae_title: str = "CT_SIM", called_ae_title: str = "REGFUSE"
) -> list[Dataset]:
    """Send `instances` by C-STORE over one association to a loopback port.

    Return the status dataset of each, which is empty if the association was rejected or closed.
    """
    datasets = [instance if isinstance(instance, Dataset) else dcmread(instance) for instance in instances]
    ae = AE(calling_ae_title)
    contexts = {(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID) for dataset in datasets}
    for sop_class, transfer_syntax in contexts:
        ae.add_requested_context(sop_class, transfer_syntax)
    # On a busy machine, an unpatched pynetdicom SCU can drop the response that it is waiting for.
    handlers = [(evt.EVT_CONN_OPEN, patch_association)]
    association = ae.associate(LOOPBACK_HOST, port, ae_title=called_ae_title, evt_handlers=handlers)
    statuses = []
    for dataset in datasets:
        try:
            statuses.append(association.send_c_store(dataset))
        except RuntimeError:  # the association is not established
            statuses.append(Dataset())
    association.release()
    return statuses
