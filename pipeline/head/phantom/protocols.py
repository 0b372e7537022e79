"""The acquisition protocols of the head phantom. This module imports neither numba nor scipy."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

# The slice axis is the cross product of the row and column directions, as in a series from a scanner.
SAGITTAL_ACQUISITION_DIRECTION = np.array([[-1.0, 0, 0], [0, 0, -1], [0, 1, 0]])


class Contrast(StrEnum):
    """An image contrast. The values seed random number generators, so changing one changes the images."""

    CT = "CT"
    T1 = "T1"
    T2 = "T2"


class Resolution(StrEnum):
    """A set of acquisition protocols, from the smallest images to images of clinical size."""

    QUICK = "quick"
    STANDARD = "standard"
    CLINICAL = "clinical"


@dataclass(frozen=True)
class AcquisitionProtocol:
    """The geometry of one series, in array order: slice, row, column."""

    shape: tuple[int, int, int]
    spacing_mm: tuple[float, float, float]
    is_sagittal: bool = False


PROTOCOLS = {
    Resolution.QUICK: {
        Contrast.CT: AcquisitionProtocol((88, 144, 144), (2.5, 1.9, 1.9)),
        Contrast.T1: AcquisitionProtocol((84, 120, 120), (2.0, 2.0, 2.0), is_sagittal=True),
        Contrast.T2: AcquisitionProtocol((48, 128, 128), (3.5, 1.9, 1.9)),
    },
    Resolution.STANDARD: {
        Contrast.CT: AcquisitionProtocol((120, 256, 256), (2.0, 1.1, 1.1)),
        Contrast.T1: AcquisitionProtocol((144, 208, 208), (1.2, 1.2, 1.2), is_sagittal=True),
        Contrast.T2: AcquisitionProtocol((56, 256, 256), (3.0, 0.95, 0.95)),
    },
    Resolution.CLINICAL: {
        Contrast.CT: AcquisitionProtocol((300, 512, 512), (1.0, 0.7, 0.7)),
        Contrast.T1: AcquisitionProtocol((176, 256, 256), (1.0, 1.0, 1.0), is_sagittal=True),
        Contrast.T2: AcquisitionProtocol((80, 512, 512), (2.0, 0.48, 0.48)),
    },
}
