"""The rigid and the deformable stage of a registration. Both raise `NoOverlapError` if the images do not overlap."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform, Transform
from pipeline.registration.contour_metric import create_contour_metrics, get_initial_transforms
from pipeline.registration.deformable import FieldOptimizer, postprocess_field
from pipeline.registration.global_search import run_global_search
from pipeline.registration.mutual_information import create_mutual_information_metric
from pipeline.registration.parameters import RegistrationParameters
from pipeline.registration.pyramid import ImagePyramid
from pipeline.registration.result import RegistrationResult
from pipeline.registration.rigid import optimize_rigid
from pipeline.structures.surface import RoiSurfacePair


class DeformableResult(NamedTuple):
    """The result of the deformable stage."""

    transform: DisplacementFieldTransform
    guided_by: tuple[str, ...]  # the guiding ROIs that agreed with the images, and were therefore used


def register_rigid(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    parameters: RegistrationParameters,
    guiding_rois: Sequence[RoiSurfacePair] = (),
    initial_transforms: Sequence[RigidTransform] = (),
) -> RegistrationResult:
    """Run the global search, then optimize its best transform in two passes.

    `initial_transforms`, and the principal axes of the first of `guiding_rois`, add candidates to the search.
    """
    candidates = list(initial_transforms)
    if guiding_rois:
        candidates.extend(get_initial_transforms(guiding_rois[0]))
    rigid, second_best_score_ratio = run_global_search(fixed, moving, parameters, candidates)

    scale_mm = parameters.rigid.rotation_scale_mm
    initial_pass = parameters.rigid.initial_pass
    image_metric = create_mutual_information_metric(fixed, moving, rigid, initial_pass.metric)
    rigid = optimize_rigid(rigid, [image_metric], initial_pass.max_evaluations, rotation_scale_mm=scale_mm)

    final_pass = parameters.rigid.final_pass
    image_metric = create_mutual_information_metric(fixed, moving, rigid, final_pass.metric)
    contour_metrics = create_contour_metrics(guiding_rois, rigid, moving.field_of_view, parameters.contours)
    rigid = optimize_rigid(
        rigid, [image_metric, *contour_metrics.values()], final_pass.max_evaluations, rotation_scale_mm=scale_mm
    )
    return RegistrationResult(
        rigid=rigid, deformable=None, second_best_score_ratio=second_best_score_ratio, guided_by=tuple(contour_metrics)
    )


def register_deformable(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    initial: Transform,
    parameters: RegistrationParameters,
    guiding_rois: Sequence[RoiSurfacePair] = (),
) -> DeformableResult:
    """Optimize a displacement field in two passes, starting at `initial`, and postprocess it."""
    initial_pass = parameters.deformable.initial_pass
    image_metric = create_mutual_information_metric(fixed, moving, initial, initial_pass.metric)
    optimizer = FieldOptimizer(initial.rigid, image_metric.points_mm, parameters.deformable)
    if isinstance(initial, DisplacementFieldTransform):
        optimizer.initialize_field(initial)
    optimizer.optimize_field(image_metric, (), initial_pass.max_evaluations)
    intermediate = optimizer.create_transform()

    final_pass = parameters.deformable.final_pass
    contour_metrics = create_contour_metrics(guiding_rois, intermediate, moving.field_of_view, parameters.contours)
    image_metric = create_mutual_information_metric(fixed, moving, intermediate, final_pass.metric)
    optimizer.optimize_field(image_metric, list(contour_metrics.values()), final_pass.max_evaluations)
    field = postprocess_field(optimizer.create_transform(), fixed, moving, parameters.deformable.postprocessing)
    return DeformableResult(field, tuple(contour_metrics))
