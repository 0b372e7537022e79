"""The `search` section of a liver-ultrasound route."""

import pytest
from pydantic import ValidationError

from daemon.workflows.registry import validate_route
from pipeline.liver.settings import SearchSettings

CONFIG_VALUES = {
    "cost": "lts-cd",
    "liver_weight": 1.0,
    "vein_weight": 2.0,
    "probe_slack_mm": 3.0,
    "liver_share": 0.4,
    "vein_share": 0.5,
    "liver_clip_mm": 6.0,
    "vein_clip_mm": 7.0,
    "samples": 88,
    "population": 9,
    "generations": 10,
    "restarts": 11,
    "learning_period": 12,
}


def test_settings_are_read_and_written_with_their_config_keys():
    assert SearchSettings.model_validate(CONFIG_VALUES).model_dump(mode="json") == CONFIG_VALUES


def test_attribute_name_is_not_a_config_key():
    with pytest.raises(ValidationError, match="generation_count"):
        SearchSettings.model_validate({"generation_count": 10})


def test_cost_function_supplies_defaults_for_the_omitted_keys():
    route = validate_route(
        {
            "name": "liver",
            "workflow": "liver-ultrasound",
            "inputs": {"fixed": {"modality": "CT"}, "moving": {"modality": "US"}},
            "search": {"cost": "CACD", "vein_weight": 1},
        }
    )
    assert route.search.boundary_weight == 1.66
    assert route.search.vein_weight == 1
    assert "deformable" not in route.get_settings()
