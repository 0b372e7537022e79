"""What is sent to a worker, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from daemon.config.routes import Role, Route
from daemon.domain.candidate import CaseCandidate
from daemon.domain.series import Instance, SeriesRecord
from daemon.system.hashing import compute_fingerprint
from dicom_io.readers.series import ImageSeries, read_series
from dicom_io.writers.files import InstanceFile
from pipeline.core.stage import Stage
from pipeline.quality.checks import Verdict

# The files in the directory of a case.
QUALITY_FILE = "quality.json"
TRANSFORM_FILE = "transform.npz"
VIEW_FILE = "view/index.json"
REPORT_FILE = "report.pdf"
REPORT_INSTANCE_FILE = "report.dcm"
PROGRESS_FILE = "progress"
# The format of the first three.
RESULT_FORMAT = 1
# The one output that is written after the others.
REPORT_OUTPUT = "report"


class ReleaseScope(StrEnum):
    """The stages of a held result that a person released."""

    ALL = "all"  # the field too, unless it failed a deformable check
    RIGID = "rigid"
    DEFORMABLE = "deformable"  # the field, even if it failed a deformable check


@dataclass(frozen=True)
class SeriesInput:
    """An image series to preprocess. `fingerprint` identifies the result of the preprocessing."""

    label: str
    fingerprint: str
    instances: tuple[Instance, ...]
    # For a workflow that preprocesses contours:
    structure_set_paths: tuple[Path, ...] = ()
    roi_patterns: tuple[str, ...] = ()

    @classmethod
    def from_candidate(cls, candidate: CaseCandidate, role: Role) -> Self:
        """Describe the series that has `role` in `candidate`."""
        series = candidate.get_series(role)
        assert series is not None
        if candidate.route.preprocesses_contours and role == Role.FIXED:
            return cls.from_contoured_series(series, candidate.attachments[role], candidate.route)
        return cls(series.label, series.fingerprint, series.instances)

    @classmethod
    def from_contoured_series(cls, series: SeriesRecord, structure_sets: Sequence[Instance], route: Route) -> Self:
        """Describe a series together with the structure sets that are preprocessed with it."""
        patterns = route.preprocessing_patterns
        digests = [instance.digest for instance in structure_sets]
        fingerprint = compute_fingerprint([series.fingerprint, repr(patterns), *digests])
        paths = tuple(instance.path for instance in structure_sets)
        return cls(series.label, fingerprint, series.instances, paths, patterns)

    def read_images(self) -> ImageSeries:
        """Read the pixel data. Raises `InvalidInputError`."""
        headers = [instance.header for instance in self.instances]
        return read_series(headers, {instance.header.sop_instance_uid: instance.path for instance in self.instances})


@dataclass(frozen=True)
class Release:
    """A person's decision to send a held result."""

    scope: ReleaseScope
    note: str  # who released it, and the comment
    reviewed_directory: Path | None  # None if the database that recorded the release had format 1


@dataclass(frozen=True)
class ParentResult:
    """A delivered case, through whose transform later contours and dose are mapped."""

    directory: Path
    changed_roles: frozenset[str]  # keys of `Job.attachment_paths`


@dataclass(frozen=True, kw_only=True)
class Job:
    """What every computation of a case needs."""

    route: Route
    inputs: Mapping[Role, SeriesInput]
    weighting: str  # of the moving series; its modality if that is not MR
    attachment_paths: Mapping[str, tuple[Path, ...]]  # as `CaseCandidate.attachments`
    output_directory: Path
    notes: tuple[str, ...] = ()
    version: int = 1
    uid_root: str | None = None
    requires_review: bool = False
    commissioning_record: Mapping[str, Any] | None = None
    mapped_roi_signatures: tuple[tuple[float, ...], ...] = ()  # of the ROIs that the node has mapped for the patient

    @classmethod
    def from_candidate(cls, candidate: CaseCandidate, output_directory: Path, **fields: Any) -> Self:
        """Create the job for a candidate that has both series."""
        assert candidate.moving is not None
        paths = {role: tuple(item.path for item in instances) for role, instances in candidate.attachments.items()}
        return cls(
            route=candidate.route,
            inputs={role: SeriesInput.from_candidate(candidate, role) for role in Role},
            weighting=candidate.moving.weighting or candidate.moving.header.modality,
            attachment_paths=paths,
            output_directory=output_directory,
            notes=candidate.notes,
            **fields,
        )


@dataclass(frozen=True, kw_only=True)
class NewJob(Job):
    """Registers the two series."""


@dataclass(frozen=True, kw_only=True)
class ReleaseJob(Job):
    """Writes the outputs of the transform that a person reviewed."""

    release: Release


@dataclass(frozen=True, kw_only=True)
class FollowUpJob(Job):
    """Maps later contours or dose through the transform that was sent."""

    parent: ParentResult
    release: Release | None = None


@dataclass(frozen=True)
class JobResult:
    """The result of a job. `files` holds the instances of each output, in sending order."""

    verdict: Verdict
    reason: str
    outcome: Stage | None = None
    files: dict[str, list[InstanceFile]] = field(default_factory=dict)
    quality_json: str = "{}"
    # For each requested output that another one replaces, the name of that other output.
    substitutes: dict[str, str] = field(default_factory=dict)


def read_progress(directory: Path) -> str:
    """Return the processing step of the job that writes to `directory`."""
    try:
        return (directory / PROGRESS_FILE).read_text() or "starting"
    except OSError:
        return "reading"
