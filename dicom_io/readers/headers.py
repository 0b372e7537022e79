"""The attributes of an instance that matching and slice stacking need.

The database stores these models as JSON without their default values, and the API returns `Patient`. The keys and
the defaults are therefore a stored format: a field's alias, or its name if it has no alias, must not change.
"""

from datetime import date, datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from pydicom import uid

SOFTWARE_NAME = "regfuse"
SERIES_DESCRIPTION_SUFFIX = f"[{SOFTWARE_NAME}]"
MAX_FRAMES = 10_000
# Replaces the image type of an ultrasound frame whose DataType is not TISSUE_INTENSITY. The value is stored.
NON_TISSUE_IMAGE_TYPE = "NOT TISSUE"

CT_SOP_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
MR_SOP_CLASSES = (uid.MRImageStorage, uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage)
IMAGE_SOP_CLASSES = (*CT_SOP_CLASSES, *MR_SOP_CLASSES, uid.EnhancedUSVolumeStorage)


class FrozenRecord(BaseModel):
    """An immutable model that is constructed by field name and serialized by alias."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class Patient(FrozenRecord):
    """The identifying attributes of the Patient module."""

    id: str
    issuer: str = ""
    name: str = ""
    birth_date: str = ""
    sex: str = ""


class Frame(FrozenRecord):
    """One image plane. A single-frame instance has one, and an enhanced instance has many."""

    index: Annotated[int, Field(alias="number")]  # zero-based, within the instance
    position_mm: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing_mm: tuple[float, ...]  # between rows, between columns
    shape: Annotated[tuple[int, int], Field(alias="size")]  # rows, columns
    thickness_mm: float | None
    rescale_slope: Annotated[float, Field(alias="slope")]
    rescale_intercept: Annotated[float, Field(alias="intercept")]
    echo_time_ms: Annotated[float | None, Field(alias="echo_ms")]
    image_type: tuple[str, ...]


class Acquisition(FrozenRecord):
    """The MR sequence parameters that determine the weighting."""

    scanning_sequence: Annotated[tuple[str, ...], Field(alias="sequence")] = ()
    repetition_time_ms: Annotated[float | None, Field(alias="repetition_ms")] = None
    echo_time_ms: Annotated[float | None, Field(alias="echo_ms")] = None
    inversion_time_ms: Annotated[float | None, Field(alias="inversion_ms")] = None
    flip_angle_degrees: Annotated[float | None, Field(alias="flip_degrees")] = None


class Header(FrozenRecord):
    """The identity, geometry and references of one SOP instance."""

    sop_instance_uid: Annotated[str, Field(alias="sop_uid")]
    sop_class_uid: Annotated[str, Field(alias="sop_class")]
    series_instance_uid: Annotated[str, Field(alias="series_uid")]
    study_instance_uid: Annotated[str, Field(alias="study_uid")]
    frame_of_reference_uid: Annotated[str, Field(alias="frame_uid")]
    patient: Patient
    modality: str
    series_description: Annotated[str, Field(alias="description")] = ""
    series_number: int | None = None
    instance_number: int | None = None
    acquired_at: Annotated[datetime | None, Field(alias="acquired")] = None
    is_self_generated: Annotated[bool, Field(alias="own_result")] = False
    frames: tuple[Frame, ...] = ()
    acquisition: Acquisition = Acquisition()
    # Ultrasound only: the point where the beams converge, in the coordinate system of the frame positions.
    apex_mm: tuple[float, ...] = ()
    # RT Dose only: whether the dose is that of a complete plan rather than of one beam.
    is_plan_dose: Annotated[bool, Field(alias="whole_dose")] = False
    # RT Structure Set only. `referenced_instances` maps a SeriesInstanceUID to SOPInstanceUIDs.
    roi_names: tuple[str, ...] = ()
    roi_frame_of_reference_uids: Annotated[tuple[str, ...], Field(alias="roi_frame_uids")] = ()
    referenced_instances: Annotated[dict[str, tuple[str, ...]], Field(alias="listed_images")] = {}

    @property
    def is_enhanced_us_volume(self) -> bool:
        """Whether the instance is an Enhanced US Volume."""
        return self.sop_class_uid == uid.EnhancedUSVolumeStorage

    @property
    def scan_uid(self) -> str:
        """The UID that groups instances into one volume.

        An ultrasound scanner adds every acquisition to the same series, so each of its instances is its own group.
        """
        return self.sop_instance_uid if self.is_enhanced_us_volume else self.series_instance_uid

    @property
    def study_date(self) -> date | None:
        """The date of `acquired_at`."""
        return self.acquired_at.date() if self.acquired_at else None
