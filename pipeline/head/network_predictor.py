"""Inference with the registration network. Importing this module imports TensorFlow."""

import numpy as np

from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform
from pipeline.head.network_inputs import compute_network_input, convert_prediction_to_transform, create_network_grid
from pipeline.head.pyramid import HeadPyramid
from pipeline.learning.architectures import load_network
from pipeline.learning.model_file import Model


class DisplacementPredictor:
    """Predicts the deformation between two rigidly aligned heads in one forward pass."""

    def __init__(self, model: Model) -> None:
        self._preprocessing = model.card.preprocessing
        self._network = load_network(model)

    def __call__(self, fixed: HeadPyramid, moving: HeadPyramid, rigid: RigidTransform) -> DisplacementFieldTransform:
        """Return the transform from fixed to moving points, which includes `rigid`."""
        grid = create_network_grid(fixed, self._preprocessing)
        inputs = compute_network_input(fixed, moving, rigid, grid, self._preprocessing)
        prediction = np.asarray(self._network(inputs[None]))[0]
        return convert_prediction_to_transform(prediction, grid, rigid, fixed)
