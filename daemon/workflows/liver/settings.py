"""The config keys of a liver route."""

from collections.abc import Iterator
from typing import override

from daemon.config.routes import ContourInput, Inputs, NetworkRoute, Role
from daemon.config.values import ConfigProblem, Pattern
from pipeline.learning.enums import Task
from pipeline.liver.checks import LIVER_CHECKS
from pipeline.liver.settings import SearchSettings
from pipeline.quality.checks import create_tolerances_model

LiverTolerances = create_tolerances_model("LiverTolerances", LIVER_CHECKS)


class LiverContourInput(ContourInput):
    """The ROIs on the CT. `roi` names the liver."""

    vessels: Pattern = r"vein|vena|vessel|portal|ivc"
    """The ROIs that are added to the veins segmented on the CT."""


class LiverInputs(Inputs):
    """The inputs of a liver route."""

    contours: LiverContourInput | None = None


class LiverRoute(NetworkRoute):
    """A route of the liver-ultrasound workflow."""

    modalities = {Role.FIXED: ("CT",), Role.MOVING: ("US",)}
    default_roi_pattern = r"^\W*(liver|leber|foie|hepar|h[ií]gado|fegato)\W*$"
    preprocesses_contours = True
    is_high_priority = True

    inputs: LiverInputs
    gate: LiverTolerances = LiverTolerances()  # type: ignore[valid-type]
    search: SearchSettings = SearchSettings()

    @property
    @override
    def preprocessing_patterns(self) -> tuple[str, ...]:
        """The patterns of the liver and of its vessels."""
        return self.roi_pattern, (self.inputs.contours or LiverContourInput()).vessels

    @property
    @override
    def method(self) -> str:
        return str(self.search.cost)

    @property
    @override
    def task(self) -> Task:
        return Task.LIVER_ULTRASOUND

    @override
    def iter_problems(self) -> Iterator[ConfigProblem]:
        yield from super().iter_problems()
        if self.inputs.moving.fetch:
            yield ("inputs", "moving", "fetch"), f"the {self.workflow} workflow has no such setting"
