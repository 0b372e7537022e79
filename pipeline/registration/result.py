"""The result of a registration."""

from dataclasses import dataclass

from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform


@dataclass(frozen=True, eq=False)
class RegistrationResult:
    """Transforms from the fixed to the moving image.

    `rigid` is the result of the rigid stage alone. `deformable.rigid` is the rigid transform closest to
    `deformable`, and is the more accurate of the two if the deformable result is within tolerance.
    """

    rigid: RigidTransform
    deformable: DisplacementFieldTransform | None
    second_best_score_ratio: float  # the score of the global search's second optimum, over that of the first
    guided_by: tuple[str, ...]  # the names of the ROIs whose contours contributed to the metric
