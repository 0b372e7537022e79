"""The preprocessing and the hyperparameters of a network."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from pipeline.learning.enums import GridCenter, InputType, NetworkSize, Optimizer, Preset

# The registration U-Net halves each axis four times.
GridSize = Annotated[int, Field(ge=16, le=256, multiple_of=16)]

_GRADIENT_FEATURE_CHANNEL_COUNT = 30
_IMAGE_CHANNEL_COUNT = 2
# An ultrasound probe has its lowest resolution in elevation.
_ELEVATION_SPACING_FACTOR = 1.5


class StoredSettings(BaseModel):
    """Settings that are stored as JSON. An alias is the stored key of its field.

    A model's checksum covers the JSON of its card, so the keys and the order of the fields must not change.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )


class PreprocessingConfig(StoredSettings):
    """The conversion of a rigidly aligned image pair, or of an ultrasound patch, to the network's input."""

    shape: tuple[GridSize, GridSize, GridSize]  # slices, rows, columns
    spacing_mm: Annotated[float, Field(ge=0.5, le=20)]
    center: Annotated[GridCenter, Field(alias="about")]
    input_type: Annotated[InputType, Field(alias="inputs")]

    @property
    def channel_count(self) -> int:
        """The number of input channels."""
        if self.input_type is InputType.GRADIENT_FEATURES:
            return _GRADIENT_FEATURE_CHANNEL_COUNT
        return _IMAGE_CHANNEL_COUNT

    @property
    def is_segmentation(self) -> bool:
        """Whether the network segments one image instead of registering two."""
        return self.input_type is InputType.B_MODE

    @property
    def voxel_spacing_mm(self) -> tuple[float, float, float]:
        """The spacing along each array axis."""
        slice_factor = _ELEVATION_SPACING_FACTOR if self.is_segmentation else 1
        return self.spacing_mm * slice_factor, self.spacing_mm, self.spacing_mm


PRESETS = {
    Preset.WHOLE_HEAD: PreprocessingConfig(
        shape=(32, 32, 32), spacing_mm=7.0, center=GridCenter.BRAIN, input_type=InputType.GRADIENT_FEATURES
    ),
    Preset.WHOLE_HEAD_FINE: PreprocessingConfig(
        shape=(48, 48, 48), spacing_mm=4.7, center=GridCenter.BRAIN, input_type=InputType.GRADIENT_FEATURES
    ),
    Preset.THESIS: PreprocessingConfig(
        shape=(64, 256, 192), spacing_mm=1.0, center=GridCenter.EYES, input_type=InputType.INTENSITIES
    ),
    Preset.ULTRASOUND: PreprocessingConfig(
        shape=(16, 64, 64), spacing_mm=1.6, center=GridCenter.PROBE, input_type=InputType.B_MODE
    ),
}


class TrainingConfig(StoredSettings):
    """The hyperparameters of one training run."""

    size: NetworkSize = NetworkSize.SMALL
    batch_size: Annotated[int, Field(ge=1, alias="batch")] = 1
    smoothness_weight: Annotated[float, Field(ge=0, alias="smoothness")] = 2.0  # lambda
    learning_rate: Annotated[float, Field(gt=0, alias="rate")] = 1e-4
    optimizer: Annotated[Optimizer, Field(alias="optimiser")] = Optimizer.ADAM
    dropout_rate: Annotated[float, Field(ge=0, lt=1, alias="dropout")] = 0.0
    epoch_count: Annotated[int, Field(ge=1, alias="epochs")] = 20
    use_cosine_decay: Annotated[bool, Field(alias="decay")] = False
    seed: Annotated[int, Field(ge=0)] = 0
