"""The description of a training dataset on disk, and its split into training and validation subjects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from pipeline.core.errors import InvalidInputError
from pipeline.learning.enums import Task
from pipeline.learning.settings import PreprocessingConfig, StoredSettings

# Lower seeds are reserved for the tests, the demo, the benchmarks and the search for cost parameters.
FIRST_TRAINING_PHANTOM_SEED = 10_000
# Written last into a directory of examples, so it marks the directory as complete.
# For a pair of heads it contains the pair, on which a sweep evaluates its networks.
COMPLETION_FILE = "pair"
_SPLIT_SEED = 0


class DatasetConfig(StoredSettings):
    """The examples to generate for each image pair or ultrasound volume."""

    task: Task
    preprocessing: Annotated[PreprocessingConfig, Field(alias="preparation")]
    augmentation_factor: Annotated[Literal[1, 4, 12, 20], Field(alias="augmentation")] = 4
    synthetic_field_count: Annotated[int, Field(alias="known_fields")] = 0  # for each pair
    phantom_count: Annotated[int, Field(alias="phantoms")] = 0

    @property
    def is_supervised(self) -> bool:
        """Whether the examples have a ground truth."""
        return self.synthetic_field_count > 0 or self.preprocessing.is_segmentation


@dataclass(frozen=True)
class Subject:
    """A patient or a phantom, whose examples all stay on one side of every split."""

    example_directories: tuple[Path, ...]  # one for each image pair or ultrasound volume
    is_phantom: bool


class DatasetSplit(NamedTuple):
    """One fold of a cross-validation."""

    training: list[Subject]
    validation: list[Subject]


def list_example_paths(subjects: Sequence[Subject]) -> list[Path]:
    """List the example files of `subjects` in a reproducible order."""
    directories = [directory for subject in subjects for directory in subject.example_directories]
    return [path for directory in directories for path in sorted(directory.glob("*.np[yz]"))]


def iter_splits(subjects: Sequence[Subject], fold_count: int) -> Iterator[DatasetSplit]:
    """Yield `fold_count` splits, such that each subject is used for validation once."""
    if len(subjects) < fold_count:
        raise InvalidInputError(
            f"at least {fold_count} patients or phantoms are required, but only {len(subjects)} are usable; "
            "add patients or use --phantoms"
        )
    order = np.random.default_rng(_SPLIT_SEED).permutation(len(subjects))
    for validation_indices in np.array_split(order, fold_count):
        yield DatasetSplit(
            training=[subject for index, subject in enumerate(subjects) if index not in validation_indices],
            validation=[subjects[index] for index in validation_indices],
        )
