"""Reading, writing and verifying model files."""

import errno
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline.core.errors import InvalidInputError
from pipeline.learning.enums import Task
from pipeline.learning.model_file import MAX_MODEL_BYTES, get_shipped_model_path, load_model

SHIPPED_PATH = get_shipped_model_path(Task.MR_TO_CT)


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model.npz"


def save_modified_arrays(path, **changes):
    with np.load(SHIPPED_PATH) as arrays:
        np.savez(path, **(dict(arrays) | changes))


@pytest.mark.parametrize("task", Task)
def test_saving_a_shipped_model_reproduces_its_card_and_checksum(task, model_path):
    shipped_path = get_shipped_model_path(task)
    load_model(shipped_path, task).save(model_path)
    with np.load(shipped_path) as expected, np.load(model_path) as actual:
        assert actual["card"] == expected["card"]
        assert actual["checksum"] == expected["checksum"]


def test_model_for_another_task_is_rejected():
    with pytest.raises(InvalidInputError, match="trained for mr-to-ct, not mr-to-mr"):
        load_model(SHIPPED_PATH, Task.MR_TO_MR)


@pytest.mark.parametrize(
    "corrupt_content",
    [
        pytest.param(lambda content: content[:5000], id="truncated"),
        pytest.param(lambda content: content[:9000] + b"flip" + content[9004:], id="overwritten"),
        pytest.param(lambda content: b"text", id="not an archive"),
    ],
)
def test_corrupt_archive_is_rejected(corrupt_content, model_path):
    model_path.write_bytes(corrupt_content(SHIPPED_PATH.read_bytes()))
    with pytest.raises(InvalidInputError, match="damaged"):
        load_model(model_path)


def test_modified_weights_fail_the_checksum(model_path):
    save_modified_arrays(model_path, arr_0=load_model(SHIPPED_PATH).weights[0] * 2)
    with pytest.raises(InvalidInputError, match="stored checksum"):
        load_model(model_path)


@pytest.mark.parametrize(
    ("modify_weight", "expected_message"),
    [(lambda weight: weight[1:], "weight shapes"), (lambda weight: weight * np.nan, "contain NaN")],
)
def test_invalid_weights_with_a_valid_checksum_are_rejected(modify_weight, expected_message, model_path):
    model = load_model(SHIPPED_PATH)
    replace(model, weights=[modify_weight(model.weights[0]), *model.weights[1:]]).save(model_path)
    with pytest.raises(InvalidInputError, match=expected_message):
        load_model(model_path)


def test_newer_format_is_rejected(model_path):
    save_modified_arrays(model_path, format=2)
    with pytest.raises(InvalidInputError, match="format 2, from a newer regfuse"):
        load_model(model_path)


def test_pickled_object_is_rejected(model_path):
    save_modified_arrays(model_path, card=np.array([print]))
    with pytest.raises(InvalidInputError, match="not a regfuse model"):
        load_model(model_path)


def test_archive_that_inflates_beyond_the_size_limit_is_rejected(model_path):
    np.savez_compressed(model_path, np.zeros(MAX_MODEL_BYTES + 1, np.uint8))
    with pytest.raises(InvalidInputError, match="size limit"):
        load_model(model_path)


def test_missing_file_is_reported_as_unreadable(model_path):
    with pytest.raises(InvalidInputError, match="cannot be read: No such file"):
        load_model(model_path)


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.EIO], ids=errno.errorcode.get)
def test_io_error_is_reported_with_its_cause(error_number, monkeypatch):
    def raise_io_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    with monkeypatch.context() as patch, pytest.raises(InvalidInputError) as raised:
        patch.setattr(Path, "open", raise_io_error)
        load_model(SHIPPED_PATH)
    assert str(raised.value) == f"model file {SHIPPED_PATH} cannot be read: {os.strerror(error_number)}"
