"""Inference with the ultrasound segmentation network. Importing this module imports TensorFlow."""

import numpy as np

from pipeline.learning.architectures import compile_network, load_network
from pipeline.learning.layer_sizes import SEGMENTATION_POOL_SIZES
from pipeline.learning.model_file import Model
from pipeline.liver.ultrasound import Segmentation, UltrasoundVolume

# The network's input size along each axis must be a multiple of the total downsampling factor.
_SIZE_MULTIPLES = np.prod(SEGMENTATION_POOL_SIZES, axis=0)


class UltrasoundSegmenter:
    """Segments the veins, the liver boundary and the liver of a whole ultrasound in one forward pass."""

    def __init__(self, model: Model) -> None:
        self._predict = compile_network(load_network(model))

    def __call__(self, ultrasound: UltrasoundVolume) -> Segmentation:
        """Segment `ultrasound`, which must have the `voxel_spacing_mm` of the model's preprocessing."""
        shape = ultrasound.grid.shape
        padding = [(0, -size % multiple) for size, multiple in zip(shape, _SIZE_MULTIPLES)]
        inputs = np.pad(ultrasound.compute_network_input(), [*padding, (0, 0)])
        padded_probabilities = np.asarray(self._predict(inputs[None]))[0]
        probabilities = padded_probabilities[: shape[0], : shape[1], : shape[2]]
        return Segmentation(
            veins=probabilities[..., 0] * ultrasound.fan_mask,
            boundary=probabilities[..., 1] * ultrasound.fan_mask,
            liver=probabilities[..., 2] * ultrasound.fan_mask,
        )
