"""The computation of all quality metrics of a head registration."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from pipeline.core.kernels import run_concurrently
from pipeline.core.stage import Stage
from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform, Transform, compute_jacobian_determinant
from pipeline.core.vectors import compute_norms
from pipeline.head.eyes import get_eye_centers_mm, sort_eyes
from pipeline.head.metrics import AUTOMATIC_EYE_NAMES, HeadMetrics
from pipeline.head.parameters import INVERSE_CONSISTENCY_PARAMETERS, SKULL_RADIUS_MM
from pipeline.head.pyramid import HeadPyramid
from pipeline.head.registration import register_head_rigid
from pipeline.quality.deformation import (
    compute_displacement_magnitudes_mm,
    compute_inverse_consistency_errors_mm,
    compute_summary_statistics,
)
from pipeline.quality.image_similarity import compute_high_pass_mutual_information, compute_image_similarity
from pipeline.quality.metrics import DeformationMetrics, ImageSimilarity, StructureAgreement
from pipeline.quality.structure_agreement import (
    EvaluationStructures,
    compute_structure_agreement,
    compute_target_changes,
)
from pipeline.registration.errors import NoOverlapError
from pipeline.registration.pyramid import SamplingMask
from pipeline.registration.result import RegistrationResult
from pipeline.registration.sampling import OverlapSample, sample_overlap
from pipeline.structures.surface import RoiSurface, RoiSurfacePair

_BRAIN_VOLUME_SAMPLE_COUNT = 2000
_BRAIN_SAMPLE_COUNT = 20_000
_JACOBIAN_SAMPLE_COUNT = 30_000
_SIMILARITY_SAMPLE_COUNT = 60_000
_MIN_MIRROR_RATIO_DENOMINATOR_NATS = 1e-4


class _UnmirroredMetrics(NamedTuple):
    """The metrics that are computed while the mirrored image is being registered."""

    brain_overlap_ml: float
    high_pass_mutual_information: float
    image_similarity: dict[Stage, ImageSimilarity]
    structure_agreement: dict[str, dict[Stage, StructureAgreement]]
    eye_centers_mm: dict[str, list[list[float]]]
    deformation: DeformationMetrics | None


def get_stage_transforms(
    fixed: HeadPyramid, moving: HeadPyramid, registration: RegistrationResult
) -> dict[Stage, Transform]:
    """Return the transform (fixed to moving) of each stage that `registration` has, in order."""
    centroid_alignment = RigidTransform.from_point_pair(
        fixed.head.center_mm, moving.head.center_mm, Rotation.identity()
    )
    transforms: dict[Stage, Transform] = {Stage.UNREGISTERED: centroid_alignment, Stage.RIGID: registration.rigid}
    if registration.deformable is not None:
        transforms[Stage.DEFORMABLE] = registration.deformable
    return transforms


def _sample_brain_overlap(
    fixed: HeadPyramid, moving: HeadPyramid, transform: Transform, sample_count: int
) -> OverlapSample:
    brain_only = fixed.with_mask(SamplingMask(fixed.head.brain, fixed.head.center_mm))
    return sample_overlap(brain_only, moving, transform, sample_count, max_radius_mm=SKULL_RADIUS_MM)


def _compute_brain_high_pass_mi(fixed: HeadPyramid, moving: HeadPyramid, rigid: RigidTransform) -> float:
    try:
        brain = _sample_brain_overlap(fixed, moving, rigid, _BRAIN_SAMPLE_COUNT)
    except NoOverlapError:
        return 0.0
    return compute_high_pass_mutual_information(fixed.medium, moving.medium, rigid, brain.points_mm)


def _compute_mirrored_high_pass_mi(fixed: HeadPyramid, moving: HeadPyramid) -> float:
    """Compute the value that a different head of the patient's size and shape reaches."""
    mirrored = moving.mirror_image()
    try:
        rigid = register_head_rigid(fixed, mirrored).rigid
    except NoOverlapError:
        return 0.0
    return _compute_brain_high_pass_mi(fixed, mirrored, rigid)


def _limit_mirror_denominator(high_pass_mi: float) -> float:
    return max(high_pass_mi, _MIN_MIRROR_RATIO_DENOMINATOR_NATS)


def _compute_brain_overlap_ml(fixed: HeadPyramid, moving: HeadPyramid, rigid: RigidTransform) -> float:
    return _sample_brain_overlap(fixed, moving, rigid, _BRAIN_VOLUME_SAMPLE_COUNT).volume_mm3 / 1000


def _sample_similarity_points_mm(fixed: HeadPyramid, moving: HeadPyramid, rigid: RigidTransform) -> np.ndarray:
    return sample_overlap(fixed, moving, rigid, _SIMILARITY_SAMPLE_COUNT, max_radius_mm=SKULL_RADIUS_MM).points_mm


def _compute_information_gain(image_similarity: Mapping[Stage, ImageSimilarity]) -> float:
    rigid_mi = image_similarity[Stage.RIGID].mutual_information
    return image_similarity[Stage.DEFORMABLE].mutual_information / max(rigid_mi, 1e-9) - 1


def _compute_overlap_fraction(source: HeadPyramid, target: HeadPyramid, source_to_target: Transform) -> float:
    mapped_mm = source_to_target.transform_points(source.head.body_points_mm)
    return float(target.field_of_view.contains_points(mapped_mm).mean())


def _compute_overlap_fractions(fixed: HeadPyramid, moving: HeadPyramid, rigid: RigidTransform) -> dict[str, float]:
    return {
        "fixed": _compute_overlap_fraction(fixed, moving, rigid),
        "moving": _compute_overlap_fraction(moving, fixed, rigid.invert()),
    }


def _pair_eyes(fixed: HeadPyramid, moving: HeadPyramid, rigid: RigidTransform) -> list[RoiSurfacePair]:
    """Pair the eyes. If only one image has any, search the other again at the positions that `rigid` gives."""
    fixed_eyes = fixed.eyes
    moving_eyes = moving.eyes
    if fixed_eyes and not moving_eyes:
        moving_eyes = moving.find_eyes_near(rigid.transform_points(get_eye_centers_mm(fixed_eyes)))
    elif moving_eyes and not fixed_eyes:
        fixed_eyes = fixed.find_eyes_near(rigid.invert().transform_points(get_eye_centers_mm(moving_eyes)))
    if not (fixed_eyes and moving_eyes):
        return []

    pairs = []
    for name, fixed_eye in zip(AUTOMATIC_EYE_NAMES, sort_eyes(fixed_eyes)):
        distances_mm = compute_norms(rigid.transform_points(fixed_eye.center_mm) - get_eye_centers_mm(moving_eyes))
        moving_eye = moving_eyes[int(distances_mm.argmin())]
        fixed_surface = RoiSurface(name, fixed_eye.compute_signed_distance_map())
        moving_surface = RoiSurface(name, moving_eye.compute_signed_distance_map())
        pairs.append(RoiSurfacePair(fixed_surface, moving_surface))
    return pairs


def _get_eye_centers_by_role(
    fixed: HeadPyramid, moving: HeadPyramid, eye_pairs: Sequence[RoiSurfacePair]
) -> dict[str, list[list[float]]]:
    if not eye_pairs:
        return {"fixed": get_eye_centers_mm(fixed.eyes).tolist(), "moving": get_eye_centers_mm(moving.eyes).tolist()}
    return {
        "fixed": [pair.fixed.interior_points_mm.mean(0).tolist() for pair in eye_pairs],
        "moving": [pair.moving.interior_points_mm.mean(0).tolist() for pair in eye_pairs],
    }


def _compute_agreement_by_stage(
    pair: RoiSurfacePair, fixed: HeadPyramid, moving: HeadPyramid, transforms: Mapping[Stage, Transform]
) -> dict[Stage, StructureAgreement]:
    agreements = {}
    for stage, transform in transforms.items():
        agreement = compute_structure_agreement(
            pair,
            fixed_to_moving=transform,
            moving_to_fixed=transform.invert(),
            fixed_field_of_view=fixed.field_of_view,
            moving_field_of_view=moving.field_of_view,
        )
        if agreement is not None:
            agreements[stage] = agreement
    return agreements


def _compute_deformation_metrics(
    fixed: HeadPyramid,
    moving: HeadPyramid,
    transform: DisplacementFieldTransform,
    structures: EvaluationStructures,
    image_similarity: Mapping[Stage, ImageSimilarity],
) -> DeformationMetrics:
    brain_points_mm = _sample_brain_overlap(fixed, moving, transform, _BRAIN_SAMPLE_COUNT).points_mm
    head_points_mm = sample_overlap(fixed, moving, transform, _JACOBIAN_SAMPLE_COUNT).points_mm
    displacements_mm = compute_displacement_magnitudes_mm(transform, brain_points_mm)
    inverse_consistency_errors_mm = compute_inverse_consistency_errors_mm(
        fixed, moving, transform, brain_points_mm, INVERSE_CONSISTENCY_PARAMETERS
    )
    return DeformationMetrics(
        mutual_information_gain=_compute_information_gain(image_similarity),
        displacement_mm=compute_summary_statistics(displacements_mm),
        max_displacement_position_mm=brain_points_mm[displacements_mm.argmax()].tolist(),
        jacobian=compute_summary_statistics(compute_jacobian_determinant(transform, head_points_mm)),
        inverse_consistency_mm=compute_summary_statistics(inverse_consistency_errors_mm),
        targets=compute_target_changes(structures, transform),
    )


def _compute_unmirrored_metrics(
    fixed: HeadPyramid, moving: HeadPyramid, registration: RegistrationResult, structures: EvaluationStructures
) -> _UnmirroredMetrics:
    rigid = registration.rigid
    transforms = get_stage_transforms(fixed, moving, registration)
    brain_overlap_ml = _compute_brain_overlap_ml(fixed, moving, rigid)
    points_mm = _sample_similarity_points_mm(fixed, moving, rigid)
    image_similarity = {
        stage: compute_image_similarity(fixed.fine, moving.fine, transform, points_mm)
        for stage, transform in transforms.items()
    }
    eye_pairs = _pair_eyes(fixed, moving, rigid)
    structure_agreement = {
        pair.name: _compute_agreement_by_stage(pair, fixed, moving, transforms)
        for pair in (*eye_pairs, *structures.pairs)
    }
    deformation = None
    if registration.deformable is not None:
        deformation = _compute_deformation_metrics(fixed, moving, registration.deformable, structures, image_similarity)
    return _UnmirroredMetrics(
        brain_overlap_ml=brain_overlap_ml,
        high_pass_mutual_information=_compute_brain_high_pass_mi(fixed, moving, rigid),
        image_similarity=image_similarity,
        structure_agreement=structure_agreement,
        eye_centers_mm=_get_eye_centers_by_role(fixed, moving, eye_pairs),
        deformation=deformation,
    )


def compute_head_metrics(
    fixed: HeadPyramid, moving: HeadPyramid, registration: RegistrationResult, structures: EvaluationStructures
) -> HeadMetrics:
    """Compute all quality metrics. Raises `NoOverlapError` if the images have almost no brain in common."""
    unmirrored, mirrored_mi = run_concurrently(
        lambda: _compute_unmirrored_metrics(fixed, moving, registration, structures),
        lambda: _compute_mirrored_high_pass_mi(fixed, moving),
    )
    unmirrored_mi = unmirrored.high_pass_mutual_information
    return HeadMetrics(
        brain_overlap_ml=unmirrored.brain_overlap_ml,
        overlap_fractions=_compute_overlap_fractions(fixed, moving, registration.rigid),
        high_pass_mutual_information=unmirrored_mi,
        mirrored_mi_ratio=mirrored_mi / _limit_mirror_denominator(unmirrored_mi),
        second_best_score_ratio=registration.second_best_score_ratio,
        image_similarity=unmirrored.image_similarity,
        structure_agreement=unmirrored.structure_agreement,
        guided_by=registration.guided_by,
        eye_centers_mm=unmirrored.eye_centers_mm,
        deformation=unmirrored.deformation,
    )


def rescore_rigid_stage(
    fixed: HeadPyramid,
    moving: HeadPyramid,
    metrics: HeadMetrics,
    scored_rigid: RigidTransform,
    new_rigid: RigidTransform,
    structures: EvaluationStructures,
) -> HeadMetrics:
    """Return the metrics of a deformable registration whose rigid stage is `new_rigid` in place of `scored_rigid`.

    The sample points and the eyes stay those of `scored_rigid`, so that the stages remain comparable.
    """
    assert metrics.deformation is not None
    points_mm = _sample_similarity_points_mm(fixed, moving, scored_rigid)
    rigid_similarity = compute_image_similarity(fixed.fine, moving.fine, new_rigid, points_mm)
    image_similarity = metrics.image_similarity | {Stage.RIGID: rigid_similarity}
    structure_agreement = {}
    for pair in (*_pair_eyes(fixed, moving, scored_rigid), *structures.pairs):
        rigid_agreement = _compute_agreement_by_stage(pair, fixed, moving, {Stage.RIGID: new_rigid})
        other_agreement = metrics.structure_agreement[pair.name].copy()
        other_agreement.pop(Stage.RIGID, None)
        by_stage = other_agreement | rigid_agreement
        structure_agreement[pair.name] = {stage: by_stage[stage] for stage in Stage if stage in by_stage}
    high_pass_mi = _compute_brain_high_pass_mi(fixed, moving, new_rigid)
    mirrored_mi = metrics.mirrored_mi_ratio * _limit_mirror_denominator(metrics.high_pass_mutual_information)
    information_gain = _compute_information_gain(image_similarity)
    changes = {
        "brain_overlap_ml": _compute_brain_overlap_ml(fixed, moving, new_rigid),
        "overlap_fractions": _compute_overlap_fractions(fixed, moving, new_rigid),
        "high_pass_mutual_information": high_pass_mi,
        "mirrored_mi_ratio": mirrored_mi / _limit_mirror_denominator(high_pass_mi),
        "image_similarity": image_similarity,
        "structure_agreement": structure_agreement,
        "deformation": metrics.deformation.model_copy(update={"mutual_information_gain": information_gain}),
    }
    return metrics.model_copy(update=changes)


def rescore_structures(
    fixed: HeadPyramid,
    moving: HeadPyramid,
    metrics: HeadMetrics,
    transforms: Mapping[Stage, Transform],
    structures: EvaluationStructures,
) -> HeadMetrics:
    """Return the stored `metrics` of `transforms`, with those that depend on contours computed for `structures`."""
    agreement = {name: value for name, value in metrics.structure_agreement.items() if name in AUTOMATIC_EYE_NAMES}
    agreement |= {pair.name: _compute_agreement_by_stage(pair, fixed, moving, transforms) for pair in structures.pairs}
    deformation = metrics.deformation
    field = transforms.get(Stage.DEFORMABLE)
    if deformation and isinstance(field, DisplacementFieldTransform):
        deformation = deformation.model_copy(update={"targets": compute_target_changes(structures, field)})
    return metrics.model_copy(update={"structure_agreement": agreement, "deformation": deformation})
