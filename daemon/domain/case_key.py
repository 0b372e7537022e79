"""The identity that the versions of a case share."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True, eq=False)
class CaseKey:
    """Cases and candidates with equal keys are versions of one case.

    Keys compare by their serialized form. A UID is received text and may contain the separator, in which case
    `parse` divides the parts differently, and the parsed key must still equal the original.
    """

    route_name: str
    frame_of_reference_uid: str  # of the fixed series
    moving_key: str = ""  # see `SeriesRecord.moving_key`; empty while no moving series has arrived

    @classmethod
    def parse(cls, text: str) -> Self:
        """Invert `serialize`."""
        route_name, _, remainder = text.partition("/")
        frame_of_reference_uid, _, moving_key = remainder.rpartition("/")
        return cls(route_name, frame_of_reference_uid, moving_key)

    def serialize(self) -> str:
        """Return the stored form, the value of the column `cases.slot`."""
        return f"{self.route_name}/{self.frame_of_reference_uid}/{self.moving_key}"

    def remove_moving_key(self) -> Self:
        """Return the key that the case has while it waits for any moving series."""
        return replace(self, moving_key="")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CaseKey) and self.serialize() == other.serialize()

    def __hash__(self) -> int:
        return hash(self.serialize())
