"""The registration of two head images. Each function raises `NoOverlapError` if the images do not overlap."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform
from pipeline.head.initialization import get_eye_alignments
from pipeline.head.parameters import HEAD_PARAMETERS
from pipeline.head.pyramid import HeadPyramid
from pipeline.registration.deformable import postprocess_field
from pipeline.registration.result import RegistrationResult
from pipeline.registration.stages import register_deformable, register_rigid
from pipeline.structures.surface import RoiSurfacePair

# Predicts a displacement field from the fixed image, the moving image and their rigid transform.
type FieldPredictor = Callable[[HeadPyramid, HeadPyramid, RigidTransform], DisplacementFieldTransform]


def register_head_rigid(
    fixed: HeadPyramid, moving: HeadPyramid, guiding_rois: Sequence[RoiSurfacePair] = ()
) -> RegistrationResult:
    """Run the global search and the rigid stage."""
    return register_rigid(fixed, moving, HEAD_PARAMETERS, guiding_rois, get_eye_alignments(fixed, moving))


def postprocess_head_field(
    field: DisplacementFieldTransform, fixed: HeadPyramid, moving: HeadPyramid
) -> DisplacementFieldTransform:
    """Apply `postprocess_field`, with the head's parameters, to a field that was not optimized iteratively."""
    return postprocess_field(field, fixed, moving, HEAD_PARAMETERS.deformable.postprocessing)


def register_head(
    fixed: HeadPyramid,
    moving: HeadPyramid,
    guiding_rois: Sequence[RoiSurfacePair] = (),
    *,
    predictor: FieldPredictor | None = None,
    iterative: bool = True,
) -> RegistrationResult:
    """Run the rigid stage, then `predictor`, then the iterative deformable stage, each starting at the last result.

    Without `predictor` and `iterative`, the result is rigid only.
    """
    rigid_result = register_head_rigid(fixed, moving, guiding_rois)
    predicted = None if predictor is None else predictor(fixed, moving, rigid_result.rigid)
    if iterative:
        initial = rigid_result.rigid if predicted is None else predicted
        deformable_result = register_deformable(fixed, moving, initial, HEAD_PARAMETERS, guiding_rois)
        guided_by = tuple(sorted({*rigid_result.guided_by, *deformable_result.guided_by}))
        return replace(rigid_result, deformable=deformable_result.transform, guided_by=guided_by)
    if predicted is None:
        return rigid_result
    return replace(rigid_result, deformable=postprocess_head_field(predicted, fixed, moving))
