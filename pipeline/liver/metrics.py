"""The quality metrics of a liver ultrasound registration."""

from typing import Annotated

from pydantic import Field

from pipeline.quality.checks import StoredModel


class LiverMetrics(StoredModel):
    """The `figures` of `quality.json` in the liver-ultrasound workflow."""

    liver_volume_ml: Annotated[float, Field(alias="liver_ml")]
    """The volume of liver in the ultrasound."""
    vessel_correlation: Annotated[float, Field(alias="vein_match")]
    """The correlation between the veins of the ultrasound and those of the CT."""
    boundary_overlap_fraction: Annotated[float, Field(alias="boundary_match")]
    """The approximate fraction of the ultrasound's liver boundary that lies on the CT's."""
    lc2: float
    """The fraction of the ultrasound's local variance that the CT and its gradient magnitude explain."""
    liver_overlap_fraction: Annotated[float, Field(alias="liver_match")]
    """The fraction of the ultrasound's liver that lies inside the CT's liver or within 5 mm of its surface."""
    second_best_score_ratio: Annotated[float, Field(alias="rival_match")]
    """The score of the best distinct pose, divided by the score of the result."""
    probe_to_skin_mm: float
    """The distance from the center of the probe's face to the skin in the CT."""
