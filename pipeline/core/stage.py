"""The stages of a registration."""

from enum import StrEnum


class Stage(StrEnum):
    """A stage of a registration. `UNREGISTERED` is the centroid alignment that results are compared with."""

    UNREGISTERED = "unregistered"
    RIGID = "rigid"
    DEFORMABLE = "deformable"
