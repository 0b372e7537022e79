"""The stored quality metrics that apply to any anatomy. This module imports no numerical library."""

from pydantic import Field

from pipeline.quality.checks import StoredModel


class SummaryStatistics(StoredModel):
    """The distribution of a quantity over sample points."""

    min: float
    mean: float
    p95: float
    max: float


class ImageSimilarity(StoredModel):
    """The similarity of the fixed and the transformed moving image."""

    mutual_information: float  # nats
    ncc: float  # the mean squared local normalized cross-correlation, from 0 to 1


class StructureAgreement(StoredModel):
    """The Dice coefficient and the surface distances of a structure that is delineated on both images."""

    dice: float
    mean_distance_mm: float
    p95_distance_mm: float


class TargetChange(StoredModel):
    """The effect of the displacement field on a target volume, relative to the rigid result."""

    translation_mm: float = Field(alias="shift_mm")  # of the centroid
    volume_change: float  # 0.1 is 10% larger


class DeformationMetrics(StoredModel):
    """The plausibility of a displacement field."""

    mutual_information_gain: float = Field(alias="information_gain")  # a fraction of the rigid result's
    displacement_mm: SummaryStatistics  # relative to the closest rigid transform
    # In fixed-image LPS coordinates. Older records lack it.
    max_displacement_position_mm: list[float] = Field(default_factory=list, alias="largest_at_mm")
    jacobian: SummaryStatistics
    inverse_consistency_mm: SummaryStatistics
    targets: dict[str, TargetChange]
