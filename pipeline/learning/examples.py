"""One training example, and its file format."""

from pathlib import Path
from typing import NamedTuple

import numpy as np


class Example(NamedTuple):
    """The network's input and the second argument of its loss, both with their channels last."""

    inputs: np.ndarray
    target: np.ndarray  # the images to compare, a target field with its weights, or labels


def save_example(example: Example, path: Path) -> None:
    """Write `example` to an .npz file in half precision."""
    np.savez(path, inputs=example.inputs.astype(np.float16), target=example.target.astype(np.float16))


def load_example(path: Path) -> Example:
    """Read a file that `save_example` wrote."""
    with np.load(path) as arrays:
        return Example(arrays["inputs"], arrays["target"])
