"""Classification of an MR series by its sequence parameters, with SeriesDescription as the fallback.

The configuration schema imports `Weighting`, so this module does not import pydicom.
"""

import re
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dicom_io.readers.headers import Acquisition


class Weighting(StrEnum):
    """The contrast weighting of an MR series."""

    T1 = "T1"
    T2 = "T2"
    FLAIR = "FLAIR"
    PD = "PD"
    OTHER = "OTHER"


_DERIVED_IMAGE_TYPE_PATTERN = re.compile(r"ADC|TRACEW|^FA$|DIFFUSION|PERFUSION|MIP|PROJECTION|^SUB|MAP|FMRI|^ASL")
_LOCALIZER_PATTERN = re.compile(r"locali[sz]|scout|survey|topogram|3.?pl(ane)?.?loc", re.IGNORECASE)
_MAP_PATTERN = re.compile(r"field.?map|(?<![a-z0-9])(b[01]|adc|dwi|dti|swi|tof)(?![a-z0-9])", re.IGNORECASE)
# In order of precedence: "T2 FLAIR" is FLAIR.
_DESCRIPTION_PATTERNS = {
    Weighting.FLAIR: re.compile(r"flair|dark.?fl|tirm", re.IGNORECASE),
    Weighting.T1: re.compile(r"t1|mp.?rage|spgr|bravo", re.IGNORECASE),
    Weighting.T2: re.compile(r"t2|ciss|fiesta", re.IGNORECASE),
    Weighting.PD: re.compile(r"(?<![a-z])pdw?(?![a-z])", re.IGNORECASE),
}

_MIN_FLAIR_INVERSION_TIME_MS = 1400
_MAX_STIR_INVERSION_TIME_MS = 300
_MIN_T2_ECHO_TIME_MS = 60
_MIN_T2_STAR_ECHO_TIME_MS = 12
_MAX_BALANCED_REPETITION_TIME_MS = 15
_MIN_BALANCED_FLIP_ANGLE_DEGREES = 35
_MAX_T1_ECHO_TIME_MS = 35
_MAX_T1_REPETITION_TIME_MS = 1000
_MIN_PD_REPETITION_TIME_MS = 1500


def get_non_anatomical_reason(acquisition: Acquisition, image_type: tuple[str, ...], description: str) -> str | None:
    """Return the reason why a series is not an anatomical image for treatment planning, or None if it is one."""
    if _LOCALIZER_PATTERN.search(description):
        return "the series is a localizer"
    if "EP" in acquisition.scanning_sequence:
        return "the series is echo-planar (diffusion, perfusion or functional) and too distorted for treatment planning"
    has_derived_type = any(_DERIVED_IMAGE_TYPE_PATTERN.search(value) for value in image_type[2:])
    # The description pattern applies only to MR series, which have a scanning sequence.
    is_described_as_map = acquisition.scanning_sequence and _MAP_PATTERN.search(description)
    if has_derived_type or is_described_as_map:
        return "the series is a derived map or projection, not an anatomical image"
    return None


def _classify_by_parameters(acquisition: Acquisition) -> Weighting | None:
    repetition_time_ms = acquisition.repetition_time_ms
    echo_time_ms = acquisition.echo_time_ms
    inversion_time_ms = acquisition.inversion_time_ms
    if not repetition_time_ms or not echo_time_ms:
        return None
    has_long_echo = echo_time_ms >= _MIN_T2_ECHO_TIME_MS
    if inversion_time_ms and inversion_time_ms > _MIN_FLAIR_INVERSION_TIME_MS and has_long_echo:
        return Weighting.FLAIR
    if inversion_time_ms and inversion_time_ms < _MAX_STIR_INVERSION_TIME_MS:
        return Weighting.OTHER  # STIR
    if has_long_echo:
        return Weighting.T2

    is_gradient_echo = "GR" in acquisition.scanning_sequence and "SE" not in acquisition.scanning_sequence
    if is_gradient_echo and echo_time_ms > _MIN_T2_STAR_ECHO_TIME_MS:
        return Weighting.OTHER  # T2*
    has_large_flip_angle = (acquisition.flip_angle_degrees or 0) >= _MIN_BALANCED_FLIP_ANGLE_DEGREES
    if is_gradient_echo and repetition_time_ms < _MAX_BALANCED_REPETITION_TIME_MS and has_large_flip_angle:
        return Weighting.T2  # balanced steady-state free precession, in which fluid is bright
    has_t1_contrast = inversion_time_ms or is_gradient_echo or repetition_time_ms <= _MAX_T1_REPETITION_TIME_MS
    if echo_time_ms <= _MAX_T1_ECHO_TIME_MS and has_t1_contrast:
        return Weighting.T1
    return Weighting.PD if repetition_time_ms >= _MIN_PD_REPETITION_TIME_MS else None


def _classify_by_description(description: str) -> Weighting | None:
    for weighting, pattern in _DESCRIPTION_PATTERNS.items():
        if pattern.search(description):
            return weighting
    return None


def classify_weighting(acquisition: Acquisition, description: str) -> Weighting:
    """Determine the weighting from the sequence parameters, or from `description` if they are inconclusive."""
    by_parameters = _classify_by_parameters(acquisition)
    by_description = _classify_by_description(description)
    # Some scanners omit InversionTime, and FLAIR then has the timing of T2.
    suggests_flair = by_description is Weighting.FLAIR or "IR" in acquisition.scanning_sequence
    if by_parameters is Weighting.T2 and not acquisition.inversion_time_ms and suggests_flair:
        return Weighting.FLAIR
    return by_parameters or by_description or Weighting.OTHER
