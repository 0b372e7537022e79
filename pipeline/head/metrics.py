"""The stored quality metrics of a head registration. This module imports no numerical library."""

from pydantic import Field

from pipeline.core.stage import Stage
from pipeline.quality.checks import StoredModel
from pipeline.quality.metrics import DeformationMetrics, ImageSimilarity, StructureAgreement

# The keys of the detected eyes in `HeadMetrics.structure_agreement`, right eye first.
AUTOMATIC_EYE_NAMES = ("Eye_R (automatic)", "Eye_L (automatic)")


class HeadMetrics(StoredModel):
    """The quality metrics of one head registration. The first five are those of the rigid stage."""

    brain_overlap_ml: float
    overlap_fractions: dict[str, float] = Field(alias="overlap_share")
    """By image role: the fraction of the image's head that lies in the other image's field of view."""
    high_pass_mutual_information: float = Field(alias="brain_detail")
    """In nats, within the brain. Any two skulls can be aligned, but sulci and ventricles agree only in one person."""
    mirrored_mi_ratio: float = Field(alias="mirror_share")
    """The high-pass mutual information of the mirrored and newly registered moving image, over the actual one."""
    second_best_score_ratio: float = Field(alias="rival_share")
    image_similarity: dict[Stage, ImageSimilarity] = Field(alias="images")
    structure_agreement: dict[str, dict[Stage, StructureAgreement]] = Field(alias="structures")
    """By structure name, then by stage."""
    guided_by: tuple[str, ...]
    """The structures that guided the registration. Their agreement is not an independent check."""
    eye_centers_mm: dict[str, list[list[float]]] = Field(default_factory=dict, alias="eyes_mm")
    """By image role, in that image's LPS coordinates."""
    deformation: DeformationMetrics | None = None
    """Displacement and inverse consistency are measured in the brain, the Jacobian determinant in the whole head."""
