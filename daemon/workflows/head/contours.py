"""The ROIs of a head case: read, cleared of those that the node generated, and paired."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from daemon.config.routes import Role
from daemon.domain.job import Job
from daemon.workflows.head.settings import HeadContourInput
from dicom_io.readers.series import ImageSeries
from dicom_io.readers.structure_sets import read_structure_set, select_newest_rois
from pipeline.core.errors import InvalidInputError
from pipeline.core.volume import Volume
from pipeline.quality.structure_agreement import EvaluationStructures
from pipeline.structures.pairing import RoiPairs, is_anatomy, is_target, pair_rois
from pipeline.structures.roi import Roi, compute_roi_signature
from pipeline.structures.surface import RoiSurface, RoiSurfacePair

_SIGNATURE_TOLERANCE_MM = 0.05
_MAX_DISPLAYED_ROIS = 12


def _is_self_generated(roi: Roi, job: Job) -> bool:
    """Compare the shape, because a planning system may export a mapped ROI without any mark of its origin."""
    if not (roi.contours_mm and job.mapped_roi_signatures):
        return False
    differences_mm = np.abs(np.subtract(job.mapped_roi_signatures, compute_roi_signature(roi)))
    return bool((differences_mm.max(1) < _SIGNATURE_TOLERANCE_MM).any())


def _read_rois(role: Role, series: ImageSeries, job: Job, notes: list[str]) -> list[Roi]:
    label = job.inputs[role].label
    roi_lists = []
    for path in job.attachment_paths[role]:
        try:
            structure_set = read_structure_set(path, series.header.frame_of_reference_uid, series.volume.grid)
        except InvalidInputError as error:
            if role in job.route.contoured_roles:
                raise InvalidInputError(f"the structure set on {label}: {error}") from None
            notes.append(f"a structure set on {label} was excluded: {error}")
            continue
        notes += [f"{label}: {note}" for note in structure_set.notes]
        roi_lists.append(structure_set.rois)
    return [roi for roi in select_newest_rois(roi_lists) if not _is_self_generated(roi, job)]


class CaseStructures:
    """The ROIs on both series of a job. What is excluded while reading them is appended to `notes`."""

    def __init__(self, fixed: ImageSeries, moving: ImageSeries, job: Job, notes: list[str]) -> None:
        series = {Role.FIXED: fixed, Role.MOVING: moving}
        self.rois = {role: _read_rois(role, series[role], job, notes) for role in Role}
        self._grids = {role: series[role].volume.grid for role in Role}
        self._route = job.route

    def _create_surfaces(self, role: Role, rois: Iterable[Roi]) -> list[RoiSurface]:
        surfaces = (RoiSurface.from_roi(roi, self._grids[role]) for roi in rois)
        return [surface for surface in surfaces if surface]

    @cached_property
    def _pairs(self) -> RoiPairs:
        pattern = self._route.roi_pattern if self._route.inputs.contours else None
        return pair_rois(
            self.rois[Role.FIXED], self._grids[Role.FIXED], self.rois[Role.MOVING], self._grids[Role.MOVING], pattern
        )

    @property
    def guiding_rois(self) -> list[RoiSurfacePair]:
        """The pairs that guide the registration."""
        settings = self._route.inputs.contours
        return self._pairs.guiding if isinstance(settings, HeadContourInput) and settings.guide else []

    def create_target_surfaces(self, role: Role, max_count: int | None = None) -> list[RoiSurface]:
        """Create the surfaces of the target volumes on the series of `role`."""
        targets = [roi for roi in self.rois[role] if is_target(roi)]
        return self._create_surfaces(role, targets[:max_count])

    def create_evaluation_structures(self) -> EvaluationStructures:
        """Collect the pairs that are scored and the targets that are checked."""
        pairs = [*self._pairs.guiding, *self._pairs.scored]
        return EvaluationStructures(pairs, *(self.create_target_surfaces(role) for role in Role))

    def create_display_maps(self, role: Role) -> list[Volume]:
        """Create the signed distance maps of the ROIs that are displayed: targets first, then the smallest."""
        rois = sorted(
            filter(is_anatomy, self.rois[role]), key=lambda roi: (not is_target(roi), sum(map(len, roi.contours_mm)))
        )
        return [surface.signed_distance for surface in self._create_surfaces(role, rois[:_MAX_DISPLAYED_ROIS])]
