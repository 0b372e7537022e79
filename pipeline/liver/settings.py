"""The `search` section of a liver-ultrasound route: the cost function of a pose and the size of the search."""

from enum import StrEnum
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

Fraction = Annotated[float, Field(gt=0, le=1)]
Weight = Annotated[float, Field(ge=0, le=100)]
DistanceMm = Annotated[float, Field(ge=0, le=60)]


class CostFunction(StrEnum):
    """The robust average of the chamfer distances from the ultrasound's features to the CT's."""

    LTS_CD = "lts-cd"  # least trimmed squares
    TACD = "tacd"  # trimmed average
    CACD = "cacd"  # clipped average


# The optimal values from table 5.4 of the liver thesis, by config key. Those of TACD are the field defaults.
_DEFAULTS_BY_COST: dict[str, dict[str, float]] = {
    CostFunction.LTS_CD: {
        "liver_weight": 1.14,
        "vein_weight": 1.71,
        "probe_slack_mm": 17.51,
        "liver_share": 0.566,
        "vein_share": 0.891,
    },
    CostFunction.CACD: {"liver_weight": 1.66, "vein_weight": 2.19, "probe_slack_mm": 23.93},
}

# The ranges of the thesis's random search, by attribute name.
_COMMON_RANGES = {"boundary_weight": (0.5, 3.0), "vein_weight": (0.5, 3.0), "probe_slack_mm": (0.0, 25.0)}
_TRIMMING_RANGES = {"boundary_fraction": (0.5, 1.0), "vein_fraction": (0.4, 0.9)}
_CLIPPING_RANGES = {"boundary_clip_mm": (3.0, 30.0), "vein_clip_mm": (3.0, 30.0)}
PARAMETER_RANGES = {
    CostFunction.LTS_CD: _COMMON_RANGES | _TRIMMING_RANGES,
    CostFunction.TACD: _COMMON_RANGES | _TRIMMING_RANGES,
    CostFunction.CACD: _COMMON_RANGES | _CLIPPING_RANGES,
}


class SearchSettings(BaseModel):
    """The parameters of the global search for an ultrasound's pose."""

    # An alias is the config key of its field. The attribute name is not accepted as a second spelling.
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, serialize_by_alias=True
    )

    cost: CostFunction = CostFunction.TACD
    """The mean distance: trimmed and squared (lts-cd), trimmed (tacd) or clipped (cacd). Each has its defaults."""
    boundary_weight: Weight = Field(default=2.35, alias="liver_weight")
    """The weight of the liver boundary's distances in the cost."""
    vein_weight: Weight = 1.43
    """The weight of the veins' distances in the cost."""
    probe_slack_mm: DistanceMm = 18.57
    """The distance between the probe and the skin up to which there is no penalty."""
    boundary_fraction: Fraction = Field(default=0.905, alias="liver_share")
    """The fraction of boundary points, closest first, that lts-cd and tacd include."""
    vein_fraction: Fraction = Field(default=0.685, alias="vein_share")
    """The fraction of vein points, closest first, that lts-cd and tacd include."""
    boundary_clip_mm: DistanceMm = Field(default=10.85, alias="liver_clip_mm")
    """The value at which cacd clips the distance of a boundary point."""
    vein_clip_mm: DistanceMm = 3.82
    """The value at which cacd clips the distance of a vein point."""
    sample_count: int = Field(default=400, ge=50, le=5000, alias="samples")
    """The number of points sampled on the liver boundary, and the number sampled in the veins."""
    population_size: int = Field(default=80, ge=6, le=500, alias="population")
    """The number of poses in each population of the differential evolution."""
    generation_count: int = Field(default=800, ge=1, le=5000, alias="generations")
    """The number of generations of each population."""
    restart_count: int = Field(default=4, ge=1, le=50, alias="restarts")
    """The number of independent populations."""
    learning_period: int = Field(default=20, ge=1, le=500)
    """The number of past generations whose successes adapt the mutation strategies and crossover rates."""

    @model_validator(mode="before")
    @classmethod
    def _apply_cost_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("cost"), str):
            return values
        cost_name = values["cost"].strip().lower()
        return _DEFAULTS_BY_COST.get(cost_name, {}) | values | {"cost": cost_name}
