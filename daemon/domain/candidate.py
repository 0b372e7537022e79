"""The inputs and results of matching."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from daemon.config.routes import Role, Route
from daemon.domain.case_key import CaseKey
from daemon.domain.enums import CaseState
from daemon.domain.series import Instance, SeriesRecord
from daemon.system.hashing import compute_fingerprint

# The key of the plan dose among the attachments. The other keys are the values of `Role`.
DOSE_ROLE = "dose"

type SeriesPair = tuple[str, str, str]  # the name of a route, and the UIDs of a fixed and a moving series


@dataclass(frozen=True)
class Pairing:
    """Two series that were registered before, or that a user paired manually."""

    route_name: str
    fixed_uid: str
    frame_of_reference_uid: str  # of the fixed series
    moving_uid: str
    is_manual: bool = False
    is_identity_confirmed: bool = False
    # Of a manual pairing, by series UID: what the user chose from. Other series and later instances are not covered.
    known_instance_counts: Mapping[str, int] = field(default_factory=dict)
    is_revoked: bool = False  # its case was discarded or withdrawn

    def confirms_identity(self, candidate: CaseCandidate) -> bool:
        """Return whether a user has confirmed that the series of `candidate`, as they are now, are of one person."""
        return (
            self.is_identity_confirmed
            and not self.is_revoked
            and (self.route_name, self.fixed_uid, self.moving_uid) == candidate.pair
            and all(
                self.known_instance_counts.get(series.uid) == len(series.instances) for series in candidate.image_series
            )
        )


@dataclass(frozen=True)
class CaseCandidate:
    """A case as the currently known series define it."""

    route: Route
    fixed: SeriesRecord
    moving: SeriesRecord | None  # None until one has arrived
    state: CaseState = CaseState.QUEUED  # WAITING, HELD or QUEUED
    reason: str = "all inputs are complete"
    # Structure sets under each `Role`, and a dose under `DOSE_ROLE`. Oldest first.
    attachments: Mapping[str, tuple[Instance, ...]] = field(default_factory=dict)
    alternatives: tuple[SeriesRecord, ...] = ()  # ranked equal to `fixed` or `moving`
    notes: tuple[str, ...] = ()
    is_manual: bool = False
    input_problem: str = ""  # the evidence that the series are incomplete or of different patients
    incomplete_uids: tuple[str, ...] = ()  # the incomplete series that `reason` names and that a user can release
    is_settling: bool = False  # whether the candidate waits only because more instances may arrive
    ready_time: float | None = None  # the end of the quiet time, if the candidate waits for nothing else

    def get_series(self, role: Role) -> SeriesRecord | None:
        """Return the fixed or the moving series."""
        return self.fixed if role == Role.FIXED else self.moving

    @property
    def key(self) -> CaseKey:
        """The key of the case that this candidate creates or updates."""
        moving_key = self.moving.moving_key if self.moving else ""
        return CaseKey(self.route.name, self.fixed.header.frame_of_reference_uid, moving_key)

    @property
    def pair(self) -> SeriesPair:
        """The route and the two series."""
        return self.route.name, self.fixed.uid, self.moving.uid if self.moving else ""

    @property
    def image_series(self) -> list[SeriesRecord]:
        """The fixed and moving series, and their alternatives."""
        return [series for series in (self.fixed, self.moving, *self.alternatives) if series]

    @property
    def attachment_series_uids(self) -> list[str]:
        """The SeriesInstanceUID of each attachment."""
        return [
            instance.header.series_instance_uid for instances in self.attachments.values() for instance in instances
        ]

    @property
    def series_uids(self) -> list[str]:
        """The UIDs of the image series and of the attachments' series."""
        return [series.uid for series in self.image_series] + self.attachment_series_uids

    @property
    def fingerprint(self) -> str:
        """A hash of the image series. Attachments do not affect it."""
        return compute_fingerprint(series.fingerprint for series in self.image_series)

    @property
    def last_received(self) -> float:
        """The time at which the newest image arrived."""
        return max(series.last_received for series in self.image_series)


@dataclass(frozen=True)
class RetrieveRequest:
    """A missing input that a PACS may have."""

    route: Route
    role: Role  # of the missing input
    reference_series: SeriesRecord  # the other input; it gives the PatientID and the date to query


@dataclass
class MatchResult:
    """What the routes make of one patient's series."""

    candidates: list[CaseCandidate] = field(default_factory=list)
    candidates_by_pair: dict[SeriesPair, CaseCandidate] = field(default_factory=dict)  # of existing cases
    retrieve_requests: list[RetrieveRequest] = field(default_factory=list)
    usable_uids: set[str] = field(default_factory=set)  # series that a route uses, or may use later
    used_uids: set[str] = field(default_factory=set)  # series that belong to a candidate
    selection_reasons: dict[str, list[str]] = field(default_factory=dict)  # by series UID, one for each route
