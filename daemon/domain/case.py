"""A case: one registration of a moving series to a fixed series, from matching to delivery."""

from dataclasses import dataclass
from typing import Self

from pydantic import Field

from daemon.config.routes import Role
from daemon.domain.candidate import CaseCandidate, SeriesPair
from daemon.domain.case_key import CaseKey
from daemon.domain.enums import TERMINAL_STATES, CaseState
from daemon.domain.job import ReleaseScope
from daemon.system.hashing import compute_fingerprint
from dicom_io.readers.headers import FrozenRecord
from pipeline.core.stage import Stage

# Values of `Case.report_status`.
REPORT_DUE = "due"
REPORT_WRITTEN = "written"


class CaseInputs(FrozenRecord):
    """The series and attachments of a case. Stored as JSON, under the aliases."""

    fingerprint: str
    series_uids: dict[str, str] = Field(alias="series")  # by role
    labels: dict[str, str]  # by role
    series_fingerprints: dict[str, str] = Field(alias="fingerprints")  # by UID, including the alternatives
    attachment_digests: dict[str, tuple[str, ...]] = Field(alias="attached")  # by role
    attachment_series_uids: tuple[str, ...] = Field(alias="attached_series")
    notes: tuple[str, ...]
    incomplete_uids: tuple[str, ...] = ()  # see `CaseCandidate`
    # Of a follow-up: the roles whose attachments it maps, and whether a user asked to map them once more.
    changed_roles: tuple[str, ...] = ()
    is_repetition: bool = False

    @classmethod
    def from_candidate(cls, candidate: CaseCandidate) -> Self:
        """Record the inputs of `candidate`."""
        series_by_role = {role.value: series for role in Role if (series := candidate.get_series(role))}
        digests_by_role = {
            role: tuple(instance.digest for instance in instances) for role, instances in candidate.attachments.items()
        }
        values = {
            "fingerprint": candidate.fingerprint,
            "series_uids": {role: series.uid for role, series in series_by_role.items()},
            "labels": {role: series.label for role, series in series_by_role.items()},
            "series_fingerprints": {series.uid: series.fingerprint for series in candidate.image_series},
            "attachment_digests": digests_by_role,
            "attachment_series_uids": candidate.attachment_series_uids,
            "notes": candidate.notes,
            "incomplete_uids": candidate.incomplete_uids,
        }
        return cls.model_validate(values)

    @classmethod
    def create_empty(cls) -> Self:
        """Create the inputs of a case whose patient was purged."""
        values = {
            "fingerprint": "",
            "series_uids": {},
            "labels": {},
            "series_fingerprints": {},
            "attachment_digests": {},
            "attachment_series_uids": (),
            "notes": (),
        }
        return cls.model_validate(values)

    @property
    def has_alternatives(self) -> bool:
        """Whether other series rank equal to the fixed or the moving series."""
        return len(self.series_fingerprints) > len(Role)


@dataclass(frozen=True)
class Case:
    """A snapshot of a stored case."""

    id: int
    patient_key: str  # empty after a purge
    route_name: str
    key: CaseKey
    state: CaseState
    reason: str  # explains the state to a user
    inputs: CaseInputs
    parent_id: int | None  # in a follow-up for later contours or dose: the case whose transform is reused
    version: int
    outcome: Stage | None  # the stage whose results are in the outbox
    release_scope: ReleaseScope | None
    release_note: str  # the user who released the case, and their comment
    attempt_count: int
    directory_name: str | None  # in the results directory, once the computation has started
    files_deleted: bool
    files_deleted_time: float
    report_status: str | None  # `REPORT_DUE`, `REPORT_WRITTEN`, or the reason why the report could not be written
    reviewed_directory_name: str | None  # of the result that a user reviewed and released
    created_time: float
    updated_time: float

    @property
    def revision(self) -> str:
        """A hash that changes with the state, the inputs and each computation."""
        inputs = self.inputs
        hashed_values = [self.state, str(self.directory_name), inputs.fingerprint, *inputs.incomplete_uids]
        return compute_fingerprint(hashed_values)[:12]

    @property
    def pair(self) -> SeriesPair:
        """The route and the two series."""
        series_uids = self.inputs.series_uids
        return self.route_name, series_uids.get(Role.FIXED, ""), series_uids.get(Role.MOVING, "")

    @property
    def is_active(self) -> bool:
        """Whether the case is in progress, or is done and its results are in force."""
        return self.state == CaseState.DONE or self.state not in TERMINAL_STATES

    @property
    def is_held_by_matcher(self) -> bool:
        """Whether the case was held before any computation, rather than by the quality gate or for review."""
        return self.state == CaseState.HELD and self.directory_name is None

    @property
    def is_not_started(self) -> bool:
        """Whether the computation has yet to start, so that arriving instances still update the case."""
        return self.state in (CaseState.WAITING, CaseState.QUEUED) or self.is_held_by_matcher

    @property
    def is_report_due(self) -> bool:
        """Whether the report has yet to be written."""
        return self.report_status == REPORT_DUE

    @property
    def is_report_written(self) -> bool:
        """Whether the report and the view files exist."""
        return self.report_status == REPORT_WRITTEN
