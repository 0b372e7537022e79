"""A route: which series form a case, how the case is computed, and which peer gets which output."""

from collections.abc import Iterator
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, override

from pydantic import Field, field_validator, model_validator

from daemon.config.values import (
    ConfigProblem,
    Duration,
    File,
    LowerCase,
    Name,
    OneOrMore,
    Pattern,
    Section,
    UpperCase,
    format_suggestion,
)
from dicom_io.readers.mr_classification import Weighting
from pipeline.core.errors import InvalidInputError
from pipeline.learning.enums import Task
from pipeline.quality.checks import Tolerances
from pipeline.visualization.options import FusionRule, MovingColor

DEFAULT_WORKFLOW = "head"


class Role(StrEnum):
    """The role of an image series in a registration."""

    FIXED = "fixed"
    MOVING = "moving"


class FetchConfig(Section):
    """Retrieval of a missing input from a PACS."""

    peer: Name
    """The PACS to query."""
    method: Annotated[Literal["get", "move"], LowerCase] = "get"
    """C-GET, or C-MOVE to the AE title of this node."""
    interval: Duration = Field(timedelta(minutes=10), alias="every")
    """The time between two queries."""


class ImageInput(Section):
    """The conditions that an image series must meet to be an input."""

    modality: Annotated[str, UpperCase]
    senders: Annotated[tuple[Name, ...], OneOrMore] = Field((), alias="from")
    """The peers whose series are accepted. By default, all peers."""
    weighting: Annotated[tuple[Annotated[Weighting, UpperCase], ...], OneOrMore] = ()
    """The accepted MR weightings. By default, all. Each weighting of the moving input gives a case."""
    body_part: Pattern | None = None
    """Must match BodyPartExamined, if the series has that attribute."""
    description: Pattern | None = None
    """Must match SeriesDescription."""
    exclude: Pattern | None = None
    """Must not match SeriesDescription, StudyDescription, ProtocolName or ManufacturerModelName."""
    tags: dict[str, Pattern] = {}
    """Patterns that other attributes must match, by DICOM keyword."""
    fetch: FetchConfig | None = None

    @field_validator("tags")
    @classmethod
    def _validate_keywords(cls, tags: dict[str, str]) -> dict[str, str]:
        from pydicom.datadict import keyword_dict

        for keyword in tags.keys() - keyword_dict.keys():
            raise ValueError(f'"{keyword}" is not a DICOM keyword; {format_suggestion(keyword, list(keyword_dict))}')
        return tags

    @model_validator(mode="after")
    def _validate_weighting(self) -> Self:
        if self.weighting and self.modality != "MR":
            raise ValueError(f"weighting requires modality MR, not {self.modality}")
        return self


class MovingInput(ImageInput):
    """The conditions for the moving series."""

    max_interval: Duration = Field(timedelta(days=30), alias="within")
    """The maximum time between the fixed and the moving series."""


class ContourInput(Section):
    """The ROIs that the registration uses."""

    roi: Pattern | None = None
    """Must match the ROI name. The default depends on the workflow."""


class Inputs(Section):
    """The inputs of a route."""

    fixed: ImageInput
    moving: MovingInput
    contours: ContourInput | None = None

    def get_image_input(self, role: Role) -> ImageInput:
        """Return the conditions for the series of `role`."""
        return self.fixed if role == Role.FIXED else self.moving


class FusionConfig(Section):
    """The settings of one series of wavelet fusion images."""

    wavelet: Annotated[str, LowerCase] = "haar"
    """Any discrete wavelet of PyWavelets."""
    approximation: Annotated[FusionRule, LowerCase] = FusionRule.AVG
    """The rule that combines the approximation coefficients."""
    detail: Annotated[FusionRule, LowerCase] = FusionRule.AVG
    """The rule that combines the detail coefficients."""
    moving_color: Annotated[MovingColor, LowerCase] = Field(default=MovingColor.RED, alias="mr_colour")
    """The color of the moving image. The fixed image is green."""

    @field_validator("wavelet")
    @classmethod
    def _validate_wavelet(cls, name: str) -> str:
        import pywt

        wavelet_names = pywt.wavelist(kind="discrete")
        if name not in wavelet_names:
            raise ValueError(f'"{name}" is not a discrete wavelet; {format_suggestion(name, wavelet_names)}')
        return name


def _flatten_keys(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class Route(Section):
    """The keys of every route. Each workflow adds its own in a subclass."""

    modalities: ClassVar[dict[Role, tuple[str, ...]]] = {Role.FIXED: ("CT",), Role.MOVING: ("MR",)}
    default_roi_pattern: ClassVar[str] = "."
    # Whether the contours of the fixed series are part of its preprocessing, and therefore required.
    preprocesses_contours: ClassVar[bool] = False
    # Whether a person waits for the result, so that the case starts while other series are still arriving.
    is_high_priority: ClassVar[bool] = False

    name: Name
    workflow: Annotated[str, LowerCase] = DEFAULT_WORKFLOW
    inputs: Inputs
    quiet_time: Duration = Field(timedelta(seconds=30), alias="quiet")
    """The time without a new slice after which a series counts as complete."""
    expiry_time: Duration = Field(timedelta(days=30), alias="expire")
    """The maximum time that a case waits for its inputs."""
    gate: Tolerances = Tolerances()
    review: Annotated[Literal["if-held", "required"], LowerCase] = "if-held"
    """With required, nothing is sent until a person releases it."""
    fusion: Annotated[tuple[FusionConfig, ...], OneOrMore, Field(min_length=1, max_length=8)] = (FusionConfig(),)
    """One mapping, or a list for several series."""
    send: dict[Name, Annotated[tuple[Annotated[str, LowerCase], ...], OneOrMore, Field(min_length=1)]] = {}
    """The outputs for each peer."""

    @property
    def requires_review(self) -> bool:
        """Whether every result is held for a person."""
        return self.review == "required"

    @property
    def roi_pattern(self) -> str:
        """The pattern of the ROI names that the registration uses."""
        return (self.inputs.contours and self.inputs.contours.roi) or self.default_roi_pattern

    @property
    def preprocessing_patterns(self) -> tuple[str, ...]:
        """The patterns of the ROI names that preprocessing reads, if `preprocesses_contours` is set."""
        return (self.roi_pattern,)

    @property
    def contoured_roles(self) -> tuple[Role, ...]:
        """The series that must have an ROI matching `roi_pattern` before a case starts."""
        return (Role.FIXED,) if self.preprocesses_contours else ()

    @property
    def uses_dose(self) -> bool:
        """Whether an RT Dose on the fixed series is attached to the case."""
        return False

    @property
    def method(self) -> str:
        """The name of the registration method, for reports and provenance."""
        return self.workflow

    @property
    def task(self) -> Task | None:
        """The task of the networks that this route can use."""
        return None

    @property
    def model_path(self) -> Path | None:
        """The file of the network that the route runs, if it runs one."""
        return None

    def get_settings(self) -> dict[str, Any]:
        """Return, by dotted config key, what determines a result besides its inputs and the model."""
        values = self.model_dump(mode="json", exclude={"name", "quiet_time", "expiry_time", "review", "send", "model"})
        values["inputs"] = {"contours": values["inputs"]["contours"]}
        return dict(_flatten_keys(values))

    def iter_problems(self) -> Iterator[ConfigProblem]:
        """Yield the values that do not fit the workflow, each with its key path within the route."""
        for role, allowed in self.modalities.items():
            if self.inputs.get_image_input(role).modality not in allowed:
                message = f"the {self.workflow} workflow takes {' or '.join(allowed)} here"
                yield ("inputs", role.value, "modality"), message


class NetworkRoute(Route):
    """A route of a workflow that can run a neural network."""

    model: File | None = None
    """A model file from `regfuse train`, in place of the shipped one."""

    @property
    @override
    def model_path(self) -> Path | None:
        from pipeline.learning.model_file import get_shipped_model_path

        return self.model or (get_shipped_model_path(self.task) if self.task else None)

    @override
    def iter_problems(self) -> Iterator[ConfigProblem]:
        yield from super().iter_problems()
        if self.model_path:
            from pipeline.learning.model_file import load_model

            try:
                load_model(self.model_path, self.task)
            except InvalidInputError as error:
                yield ("model",), str(error)
        elif self.model:
            yield ("model",), f'the method "{self.method}" uses no model'
