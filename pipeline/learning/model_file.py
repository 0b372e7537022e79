"""The file format of a trained network: plain arrays and JSON in an .npz archive, with no code and no patient data."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Annotated
from zipfile import BadZipFile, ZipFile

import numpy as np
from pydantic import Field

from pipeline.core.errors import InvalidInputError
from pipeline.learning.enums import NetworkSize, Task
from pipeline.learning.layer_sizes import get_weight_shapes
from pipeline.learning.settings import PreprocessingConfig, StoredSettings, TrainingConfig

MODEL_FORMAT = 1
MAX_MODEL_BYTES = 50_000_000
_SHIPPED_MODEL_DIRECTORY = Path(__file__).parent / "models"
_NAME_CHECKSUM_LENGTH = 12
# What zipfile, numpy and pydantic raise for a malformed archive.
_PARSE_ERRORS = (BadZipFile, zlib.error, OSError, KeyError, ValueError, MemoryError)


class TrainingRecord(StoredSettings):
    """The settings, the amount of data and the losses by epoch of one training run."""

    config: Annotated[TrainingConfig, Field(alias="training")]
    is_supervised: Annotated[bool, Field(alias="supervised")]
    phantom_count: Annotated[int, Field(alias="phantoms")]
    patient_count: Annotated[int, Field(alias="patients")]
    example_count: Annotated[int, Field(alias="examples")]
    training_losses: Annotated[tuple[float, ...], Field(alias="training_loss")]
    validation_losses: Annotated[tuple[float, ...], Field(alias="validation_loss")]


class ModelCard(StoredSettings):
    """The architecture and the training history of a model."""

    task: Task
    size: NetworkSize
    preprocessing: Annotated[PreprocessingConfig, Field(alias="preparation")]
    records: tuple[TrainingRecord, ...]  # fine-tuning appends one


@dataclass(frozen=True, eq=False)
class Model:
    """A trained network, with its weights in the order of Keras's `get_weights`."""

    card: ModelCard
    weights: Sequence[np.ndarray]

    @property
    def checksum(self) -> str:
        """The SHA-256 digest of the card's JSON and the weights."""
        digest = hashlib.sha256(self.card.model_dump_json().encode())
        for weight in self.weights:
            digest.update(weight.astype("<f4").tobytes())
        return digest.hexdigest()

    @property
    def name(self) -> str:
        """The identifier of this model in results and in commissioning records."""
        return f"{self.card.task}-{self.card.size}-{self.checksum[:_NAME_CHECKSUM_LENGTH]}"

    def save(self, path: Path) -> None:
        """Write the model to `path` atomically."""
        partial_path = path.with_name(f"{path.name}.partial")
        with partial_path.open("wb") as file:
            np.savez(file, *self.weights, format=MODEL_FORMAT, card=self.card.model_dump_json(), checksum=self.checksum)
        partial_path.replace(path)


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_MODEL_BYTES:
        raise InvalidInputError(f"{path} exceeds the size limit of a model ({MAX_MODEL_BYTES:,} bytes)")


def _read_content(path: Path) -> bytes:
    """Read the whole file before it is parsed, because zipfile reports some I/O errors as a malformed archive."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_MODEL_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"model file {path} cannot be read: {error.strerror or error}") from error
    _check_size(path, len(content))
    return content


def _parse_model(path: Path, content: bytes) -> Model:
    with ZipFile(BytesIO(content)) as archive:
        _check_size(path, sum(entry.file_size for entry in archive.infolist()))
    with np.load(BytesIO(content), allow_pickle=False) as arrays:
        if arrays["format"] > MODEL_FORMAT:
            raise InvalidInputError(
                f"{path} has model format {arrays['format']}, from a newer regfuse; this version reads {MODEL_FORMAT}"
            )
        card = ModelCard.model_validate_json(str(arrays["card"]))
        expected_shapes = get_weight_shapes(card.size, card.preprocessing)
        weights = [arrays[f"arr_{index}"].astype(np.float32) for index in range(len(expected_shapes))]
        expected_checksum = str(arrays["checksum"])

    model = Model(card, weights)
    if model.checksum != expected_checksum:
        raise InvalidInputError(f"{path} is damaged: the model card and the weights do not match the stored checksum")
    if [weight.shape for weight in weights] != expected_shapes:
        raise InvalidInputError(f"{path} is damaged: the weight shapes do not match the {card.size} architecture")
    if not all(np.isfinite(weight).all() for weight in weights):
        raise InvalidInputError(f"{path} is damaged: the weights contain NaN or infinity")
    return model


def load_model(path: Path, task: Task | None = None) -> Model:
    """Read and verify a model file.

    Raises `InvalidInputError` if the file cannot be read, is not a model, is damaged, or was not trained for `task`.
    """
    content = _read_content(path)
    try:
        model = _parse_model(path, content)
    except InvalidInputError:
        raise
    except _PARSE_ERRORS as error:
        raise InvalidInputError(f"{path} is not a regfuse model, or is damaged") from error
    if task is not None and model.card.task != task:
        raise InvalidInputError(f"{path} was trained for {model.card.task}, not {task}")
    return model


def get_shipped_model_path(task: Task) -> Path:
    """Return the path of the model for `task` that is installed with regfuse."""
    return _SHIPPED_MODEL_DIRECTORY / f"{task}.npz"
