"""The tissue labels of the head phantom, and their intensities in each contrast."""

from enum import IntEnum, auto

import numpy as np

from pipeline.head.phantom.protocols import Contrast


class Tissue(IntEnum):
    """A label in the tissue map of the head phantom."""

    AIR = 0
    SKIN = auto()
    FAT = auto()
    MUSCLE = auto()
    BONE = auto()
    MARROW = auto()
    FLUID = auto()
    VENTRICLE = auto()
    GRAY_MATTER = auto()
    WHITE_MATTER = auto()
    TUMOR = auto()
    VITREOUS = auto()
    SCLERA = auto()
    LENS = auto()
    PLASTIC = auto()
    METAL = auto()


_COLUMNS = (Contrast.CT, Contrast.T1, Contrast.T2)
_INTENSITIES = {
    Tissue.AIR: (-1000, 0, 0),
    Tissue.SKIN: (60, 480, 330),
    Tissue.FAT: (-95, 1050, 800),
    Tissue.MUSCLE: (52, 400, 240),
    Tissue.BONE: (1300, 50, 40),
    Tissue.MARROW: (520, 640, 380),
    Tissue.FLUID: (9, 130, 1450),
    Tissue.VENTRICLE: (6, 120, 1500),
    Tissue.GRAY_MATTER: (38, 440, 680),
    Tissue.WHITE_MATTER: (29, 640, 460),
    Tissue.TUMOR: (44, 330, 980),
    Tissue.VITREOUS: (8, 170, 1400),
    Tissue.SCLERA: (62, 420, 200),
    Tissue.LENS: (85, 460, 180),
    Tissue.PLASTIC: (180, 0, 0),
    Tissue.METAL: (3000, 0, 0),
}


def get_tissue_intensities(contrast: Contrast | str) -> np.ndarray:
    """Return the float32 intensities, indexed by `Tissue`: HU for CT, and arbitrary units for MR."""
    column = _COLUMNS.index(Contrast(contrast))
    return np.array([_INTENSITIES[tissue][column] for tissue in Tissue], np.float32)
