"""The config keys of a head route."""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, override

from daemon.config.routes import ContourInput, Inputs, NetworkRoute, Role
from daemon.config.values import ConfigProblem, LowerCase, Section
from pipeline.head.checks import HeadTolerances
from pipeline.learning.enums import Task


class DeformableMethod(StrEnum):
    """How the displacement field is estimated."""

    ITERATIVE = "iterative"
    NETWORK = "network"
    NETWORK_THEN_ITERATIVE = "network+iterative"
    NONE = "none"


class HeadContourInput(ContourInput):
    """The ROIs that guide the registration if both series have them."""

    required: bool = False
    """Wait until both series have a matching ROI."""
    guide: bool = True
    """If false, the matching ROIs are only scored."""


class DoseInput(Section):
    """The newest plan dose on the fixed series, for the dose output. A case never waits for it."""

    show: Annotated[Literal["lines", "wash"], LowerCase] = "lines"
    """Isodose lines or a color wash."""


class HeadInputs(Inputs):
    """The inputs of a head route."""

    contours: HeadContourInput | None = None
    dose: DoseInput | None = None


class HeadRoute(NetworkRoute):
    """A route of the head workflow."""

    modalities = {Role.FIXED: ("CT", "MR"), Role.MOVING: ("MR",)}
    default_roi_pattern = "ventric"

    inputs: HeadInputs
    gate: HeadTolerances = HeadTolerances()  # type: ignore[valid-type]
    deformable: Annotated[DeformableMethod, LowerCase] = DeformableMethod.ITERATIVE
    """With none, the registration is rigid only."""
    pixels: Annotated[Role, LowerCase] = Role.FIXED
    """The series whose pixel spacing the resampled MR and the captures get."""
    eyes: bool = False
    """Add the eyes, segmented on the fixed series, to the structures output."""

    @property
    def uses_network(self) -> bool:
        """Whether a network predicts the field."""
        return self.deformable in (DeformableMethod.NETWORK, DeformableMethod.NETWORK_THEN_ITERATIVE)

    @property
    def is_iterative(self) -> bool:
        """Whether the field is optimized iteratively."""
        return self.deformable in (DeformableMethod.ITERATIVE, DeformableMethod.NETWORK_THEN_ITERATIVE)

    @property
    @override
    def contoured_roles(self) -> tuple[Role, ...]:
        return tuple(Role) if self.inputs.contours and self.inputs.contours.required else ()

    @property
    @override
    def uses_dose(self) -> bool:
        return self.inputs.dose is not None

    @property
    @override
    def method(self) -> str:
        return self.deformable.value

    @property
    @override
    def task(self) -> Task:
        return Task.MR_TO_CT if self.inputs.fixed.modality == "CT" else Task.MR_TO_MR

    @property
    @override
    def model_path(self) -> Path | None:
        return super().model_path if self.uses_network else None

    @override
    def iter_problems(self) -> Iterator[ConfigProblem]:
        yield from super().iter_problems()
        if not self.uses_dose and any("dose" in names for names in self.send.values()):
            yield ("send",), 'the dose output needs "dose: {}" among the inputs'
