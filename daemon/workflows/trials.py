"""Commissioning trials: inputs with a known transform, and measurements of what the destination received."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.quality.checks import Bound

# From AAPM TG-132. Its tolerance for a rigid registration is half a voxel.
MEAN_TOLERANCE_MM = 2.0
MAX_TOLERANCE_MM = 5.0
CONTOUR_TOLERANCE_MM = 2.0
MIN_DICE = 0.8
# The seed of the first commissioning phantom.
FIRST_SEED = 100
# In the directory of a trial: the registration objects of the known transform, which are not sent to the node.
GROUND_TRUTH_DIRECTORY = "answer"


@dataclass(frozen=True)
class Measurement:
    """A measured value and its tolerance."""

    name: str
    value: float
    tolerance: float
    bound: Bound = Bound.MAX

    @property
    def passed(self) -> bool:
        """Whether the value is within the tolerance."""
        return self.bound.is_satisfied(self.value, self.tolerance)


@dataclass(frozen=True)
class Trial:
    """One commissioning case. Without `measure_results`, the case must be held."""

    name: str
    write_inputs: Callable[[Path], None]
    # Takes the input directory and the files that the destination received.
    measure_results: Callable[[Path, Sequence[Path]], Iterator[Measurement]] | None
