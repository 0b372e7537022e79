"""Retrieval of the missing inputs of waiting cases from a PACS."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from pydicom.uid import RTStructureSetStorage

from daemon.config.routes import FetchConfig, Role
from daemon.domain.candidate import RetrieveRequest
from daemon.services.context import NodeContext
from daemon.services.peers import check_peer_unchanged, create_endpoint, create_local_settings
from daemon.services.storage_scp import handle_c_store
from daemon.services.supervisor import send_heartbeat
from daemon.system.errors import DependencyError
from daemon.system.logs import format_exception_location, logger
from dicom_io.net.errors import PeerConnectionError
from dicom_io.net.query_retrieve_scu import QueryRetrieveSCU, RemoteSeries, RetrieveMethod, open_query_retrieve_scu
from dicom_io.net.receive_budget import AssociationMemory
from dicom_io.readers.headers import IMAGE_SOP_CLASSES, SERIES_DESCRIPTION_SUFFIX

# A series that ends the association must not block the others, and a silent peer must not cost a timeout for each.
_MAX_ASSOCIATIONS_PER_ATTEMPT = 3
# A series is incomplete without its instances of these SOP classes. "" is a SOP class that the peer does not return.
_REQUIRED_SOP_CLASSES = (*IMAGE_SOP_CLASSES, RTStructureSetStorage, "")

type _RequestKey = tuple[str, Role, str]  # the route name, the missing role and the UID of the reference series


def _get_request_key(request: RetrieveRequest) -> _RequestKey:
    return request.route.name, request.role, request.reference_series.uid


def _get_fetch_config(request: RetrieveRequest) -> FetchConfig:
    fetch = request.route.inputs.get_image_input(request.role).fetch
    assert fetch is not None
    return fetch


def _can_query(request: RetrieveRequest) -> bool:
    header = request.reference_series.header
    return bool(header.patient.id and header.study_date)


def _log_failure(peer_name: str, error: Exception) -> None:
    logger.warning(f"retrieving from {peer_name} failed: {error}", extra={"event": "fetch failed"})


class _RetrieveAttempt:
    """Retrieves the series that can satisfy one request and are not stored completely."""

    def __init__(self, context: NodeContext, patient_key: str, request: RetrieveRequest) -> None:
        self._context = context
        self._database = context.database
        self._patient_key = patient_key
        self._request = request
        self._modality = request.route.inputs.get_image_input(request.role).modality
        self._fetch = _get_fetch_config(request)
        self._peer = context.config.peers[self._fetch.peer]

    def retrieve_missing_series(self) -> bool:
        """Return whether every series was retrieved. Raises `PeerConnectionError` if the peer cannot be queried."""
        remaining_series: deque[RemoteSeries] = deque()
        has_failure = False
        for association_index in range(_MAX_ASSOCIATIONS_PER_ATTEMPT):
            with self._open_scu() as scu:
                if association_index == 0:
                    remaining_series.extend(self._find_missing_series(scu))
                while remaining_series and scu.association.is_established:
                    if self._is_cancelled():
                        return False
                    check_peer_unchanged(self._context.config, self._fetch.peer, self._peer)
                    try:
                        self._retrieve_series(scu, remaining_series.popleft())
                    except PeerConnectionError as error:
                        _log_failure(self._fetch.peer, error)
                        has_failure = True
            if not remaining_series:
                return not has_failure
        return False

    def _is_cancelled(self) -> bool:
        is_purged = self._database.series.find_patient_key(self._request.reference_series.uid) is None
        return is_purged or self._context.stopping.is_set()

    @contextmanager
    def _open_scu(self) -> Iterator[QueryRetrieveSCU]:
        context = self._context
        node = context.config.node
        memory = AssociationMemory(context.receive_budget, create_local_settings(node))
        with open_query_retrieve_scu(
            create_endpoint(node, self._peer),
            RetrieveMethod(self._fetch.method),
            self._modality,
            memory,
            handle_c_store=partial(handle_c_store, context=context, peer_name=self._fetch.peer, memory=memory),
            on_response=send_heartbeat,
        ) as scu:
            try:
                yield scu
            finally:
                context.transfers.end_transfer(scu.association)

    def _find_missing_series(self, scu: QueryRetrieveSCU) -> list[RemoteSeries]:
        """List the series of the modality in every study of the time window, with the structure sets of those studies.

        C-FIND does not return the attributes that a route selects on, so the newest study may have no usable series.
        """
        max_interval = timedelta(days=self._request.route.inputs.moving.max_interval.days)
        header = self._request.reference_series.header
        assert header.study_date is not None
        first_date = header.study_date - max_interval
        last_date = header.study_date + max_interval
        matches = []
        for study_uid in scu.find_studies(header.patient.id, first_date, last_date):
            study_series = [
                series
                for series in scu.find_series(study_uid)
                if not series.description.endswith(SERIES_DESCRIPTION_SUFFIX)
            ]
            if any(series.modality == self._modality for series in study_series):
                matches += [series for series in study_series if series.modality in (self._modality, "RTSTRUCT")]
        patient_series = self._database.series.list_by_patient(self._patient_key)
        complete_uids = {series.uid for series in patient_series if not series.incomplete_reason}
        return [series for series in matches if series.series_instance_uid not in complete_uids]

    def _get_arrival_time(self, series_uid: str) -> float | None:
        """Return the time from which the response timeout counts, or None to stop waiting."""
        send_heartbeat()
        return None if self._context.stopping.is_set() else self._context.transfers.get_last_arrival_time(series_uid)

    def _retrieve_series(self, scu: QueryRetrieveSCU, series: RemoteSeries) -> None:
        series_uid = series.series_instance_uid
        transfers = self._context.transfers
        with transfers.track_retrieve(scu.association, self._patient_key, series_uid):
            start_time = time.monotonic()
            is_successful = scu.retrieve_series(series, partial(self._get_arrival_time, series_uid))
            arrival_time = transfers.get_last_arrival_time(series_uid)
            has_received_instances = arrival_time is not None and arrival_time > start_time
            # A C-MOVE also succeeds if the peer has another machine's address for the node's AE title.
            if not (is_successful and has_received_instances):
                self._check_instances_stored(scu, series)
        if has_received_instances:
            self._database.audit.record_event("fetched", f"series {series_uid} from {self._fetch.peer}")

    def _check_instances_stored(self, scu: QueryRetrieveSCU, series: RemoteSeries) -> None:
        """Raise `PeerConnectionError` unless each image or structure set that the peer lists is stored."""
        sop_classes = scu.find_instances(series)
        if not sop_classes:
            raise PeerConnectionError(f"{scu.endpoint} did not send every instance of a series, and lists none")
        required_uids = [uid for uid, sop_class in sop_classes.items() if sop_class in _REQUIRED_SOP_CLASSES]
        missing_count = sum(self._database.series.find_instance(uid) is None for uid in required_uids)
        if missing_count:
            raise PeerConnectionError(
                f"{scu.endpoint} did not send {missing_count} of the {len(required_uids)} instances of a series"
            )


class Retriever:
    """Repeats the retrieve requests of each patient until they are replaced or the case expires.

    A request is also repeated while one of its series has failed, since that series may be better than the others.
    """

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._database = context.database
        self._lock = threading.Lock()
        self._requests: dict[str, list[RetrieveRequest]] = {}
        self._unfinished_requests: dict[tuple[str, _RequestKey], RetrieveRequest] = {}  # by patient key and request
        self._next_attempt_times: dict[str, float] = {}

    def set_requests(self, patient_key: str, requests: Sequence[RetrieveRequest]) -> None:
        """Replace the retrieve requests of a patient."""
        with self._lock:
            self._requests[patient_key] = [request for request in requests if _can_query(request)]

    def poll_once(self) -> None:
        """Attempt each request that is due."""
        now = self._database.clock.get_time()
        for patient_key, request in self._list_due_requests(now):
            send_heartbeat()
            fetch = _get_fetch_config(request)
            self._next_attempt_times[patient_key] = now + fetch.interval.total_seconds()
            try:
                self._run_attempt(patient_key, request)
            except (PeerConnectionError, RuntimeError) as error:  # pynetdicom raises the latter on a closed association
                _log_failure(fetch.peer, error)
            except DependencyError:
                raise
            except Exception as error:  # the request of one patient must not block those of the others
                detail = f"retrieving from {fetch.peer} failed: {format_exception_location(error)}"
                self._database.audit.record_event("fault", detail, alert=True)

    def _run_attempt(self, patient_key: str, request: RetrieveRequest) -> None:
        key = (patient_key, _get_request_key(request))
        self._unfinished_requests[key] = request
        is_purged = self._database.series.find_patient_key(request.reference_series.uid) is None
        if is_purged or _RetrieveAttempt(self._context, patient_key, request).retrieve_missing_series():
            del self._unfinished_requests[key]

    def _is_current(self, request: RetrieveRequest, now: float) -> bool:
        """Return whether the case has not expired, and a reload has not removed the retrieval from its route."""
        route = self._context.config.get_route(request.route.name)
        if route is None or route.inputs.get_image_input(request.role).fetch is None:
            return False
        expiry_time = request.reference_series.last_received + request.route.expiry_time.total_seconds()
        return now <= expiry_time and _get_fetch_config(request).peer in self._context.config.peers

    def _list_due_requests(self, now: float) -> list[tuple[str, RetrieveRequest]]:
        with self._lock:
            self._requests = {
                patient_key: requests
                for patient_key, requests in self._requests.items()
                if any(self._is_current(request, now) for request in requests)
            }
            requests_by_key = {
                (patient_key, _get_request_key(request)): request
                for patient_key, requests in self._requests.items()
                for request in requests
            }
        self._unfinished_requests = {
            key: request for key, request in self._unfinished_requests.items() if self._is_current(request, now)
        }
        self._next_attempt_times = {key: due for key, due in self._next_attempt_times.items() if due > now}
        return [
            (patient_key, request)
            for (patient_key, _), request in (self._unfinished_requests | requests_by_key).items()
            if patient_key not in self._next_attempt_times and self._is_current(request, now)
        ]
