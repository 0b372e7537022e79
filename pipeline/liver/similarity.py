"""Differentiable similarity metrics between an ultrasound and a CT, which refine and rank the candidate poses."""

from abc import ABC, abstractmethod
from typing import NamedTuple, override

import numpy as np

from pipeline.core.filters import gaussian_smooth
from pipeline.core.grid import Grid
from pipeline.core.interpolation import sample_volume, sample_with_gradients
from pipeline.core.transforms import RigidTransform
from pipeline.core.volume import Volume
from pipeline.liver.ct import RESPIRATORY_SIGMA_MM, LiverCT
from pipeline.liver.ultrasound import LABEL_THRESHOLD, Segmentation, UltrasoundVolume

# Makes the optimizer's first step about one millimeter long.
_OPTIMIZER_SCALE = 100.0
_NORM_EPSILON = 1e-6

_VESSEL_SAMPLE_COUNT = 15_000
# Keeps the derivative of the square root finite outside the veins.
_VESSEL_ROOT_OFFSET = 0.01

_BOUNDARY_SAMPLE_COUNT = 2000
_BOUNDARY_KERNEL_WIDTH_MM = 2 * RESPIRATORY_SIGMA_MM

_LC2_PATCH_COUNT = 350
_LC2_PATCH_OFFSETS_MM = Grid.from_center((4, 4, 4), 3.5, (0, 0, 0)).get_points().reshape(-1, 3)
# Patches are centered in or near the liver, and away from the edge of the field of view.
_LC2_MASK_SIGMA_MM = 4
_LC2_MIN_LIVER_FRACTION = 0.2
_LC2_MIN_FAN_FRACTION = 0.97
_LC2_SPECKLE_SIGMA_MM = 1.5
# Keeps the regression from fitting the noise of a uniform CT patch.
_LC2_RIDGE = 0.01


class Similarity(NamedTuple):
    """A similarity from about 0 to 1, and its (n, 3) derivatives by the position of each ultrasound point."""

    value: float
    gradients: np.ndarray


class UltrasoundMetric(ABC):
    """A registration `Metric` that is sampled at ultrasound points. A pose maps those points to the CT."""

    points_mm: np.ndarray
    weight = 1.0

    @abstractmethod
    def compute_similarity(self, pose: RigidTransform) -> Similarity:
        """Compute the unweighted similarity at `pose`."""

    def get_value_and_derivative(self, displaced_mm: np.ndarray, rigid: RigidTransform) -> tuple[float, np.ndarray]:
        """Return the weighted similarity for the rigid optimizer, whose `displaced_mm` always equal `points_mm`."""
        similarity = self.compute_similarity(rigid)
        scale = _OPTIMIZER_SCALE * self.weight
        return scale * similarity.value, scale * similarity.gradients

    def _sample_ct(self, volume: Volume, pose: RigidTransform) -> tuple[np.ndarray, np.ndarray]:
        """Sample `volume` at the transformed points. The gradients are in the ultrasound's coordinates."""
        values, gradients = sample_with_gradients(volume, pose.transform_points(self.points_mm))
        return values, gradients @ pose.matrix[:3, :3]


class VesselCorrelationMetric(UltrasoundMetric):
    """The correlation of the veins. Unlike the chamfer cost, it penalizes a vein that only the CT contains."""

    def __init__(self, ct: LiverCT, ultrasound: UltrasoundVolume, segmentation: Segmentation) -> None:
        self._ct_veins = ct.veins
        mask = np.maximum(segmentation.liver, segmentation.veins) > LABEL_THRESHOLD
        self.points_mm = ultrasound.sample_points(mask, _VESSEL_SAMPLE_COUNT)
        veins = gaussian_smooth(Volume(segmentation.veins, ultrasound.grid), RESPIRATORY_SIGMA_MM)
        # The square root keeps one trunk from outweighing all branches.
        roots = np.sqrt(sample_volume(veins, self.points_mm) + _VESSEL_ROOT_OFFSET)
        centered_roots = roots - roots.mean()
        self._normalized_roots = centered_roots / (np.linalg.norm(centered_roots) + _NORM_EPSILON)

    @override
    def compute_similarity(self, pose: RigidTransform) -> Similarity:
        values, gradients = self._sample_ct(self._ct_veins, pose)
        roots = np.sqrt(values + _VESSEL_ROOT_OFFSET)
        centered_roots = roots - roots.mean()
        norm = np.linalg.norm(centered_roots) + _NORM_EPSILON
        correlation = float(self._normalized_roots @ centered_roots / norm)
        derivatives = (self._normalized_roots - correlation * centered_roots / norm) / (2 * norm * roots)
        return Similarity(correlation, derivatives[:, None] * gradients)


class BoundaryOverlapMetric(UltrasoundMetric):
    """The approximate fraction of the ultrasound's liver boundary that lies on the CT's, by a Cauchy kernel."""

    weight = 0.5

    def __init__(self, ct: LiverCT, ultrasound: UltrasoundVolume, segmentation: Segmentation) -> None:
        self._signed_distance = ct.liver_signed_distance
        self.points_mm = ultrasound.sample_points(segmentation.boundary > LABEL_THRESHOLD, _BOUNDARY_SAMPLE_COUNT)

    @override
    def compute_similarity(self, pose: RigidTransform) -> Similarity:
        distances_mm, gradients = self._sample_ct(self._signed_distance, pose)
        point_count = max(len(distances_mm), 1)
        overlaps = 1 / (1 + (distances_mm / _BOUNDARY_KERNEL_WIDTH_MM) ** 2)
        derivatives = -2 * distances_mm * overlaps**2 / _BOUNDARY_KERNEL_WIDTH_MM**2 / point_count
        return Similarity(float(overlaps.sum() / point_count), derivatives[:, None] * gradients)


class LC2Metric(UltrasoundMetric):
    """Linear correlation of linear combination (Wein et al. 2013).

    This is the fraction of the ultrasound's local variance that the CT's intensity and gradient magnitude explain.
    """

    weight = 2.0

    def __init__(self, ct: LiverCT, ultrasound: UltrasoundVolume, segmentation: Segmentation) -> None:
        self._ct = ct
        liver_fractions = gaussian_smooth(Volume(segmentation.liver, ultrasound.grid), _LC2_MASK_SIGMA_MM).voxels
        fan_fractions = gaussian_smooth(Volume(ultrasound.fan_mask, ultrasound.grid), _LC2_MASK_SIGMA_MM).voxels
        center_mask = (liver_fractions > _LC2_MIN_LIVER_FRACTION) & (fan_fractions > _LC2_MIN_FAN_FRACTION)
        patch_points_mm = ultrasound.sample_points(center_mask, _LC2_PATCH_COUNT)[:, None] + _LC2_PATCH_OFFSETS_MM
        self.points_mm = patch_points_mm.reshape(-1, 3)

        patches = sample_volume(gaussian_smooth(ultrasound.intensities, _LC2_SPECKLE_SIGMA_MM), patch_points_mm)
        patches -= patches.mean(1, keepdims=True)
        # This scaling weights each patch by its standard deviation.
        norms = np.linalg.norm(patches, axis=1, keepdims=True) + _NORM_EPSILON
        self._patches = patches / np.sqrt(norms * norms.sum())

    @override
    def compute_similarity(self, pose: RigidTransform) -> Similarity:
        intensities, intensity_gradients = self._sample_ct(self._ct.intensities, pose)
        magnitudes, magnitude_gradients = self._sample_ct(self._ct.gradient_magnitude, pose)
        # (patches, 2, points in a patch)
        regressors = np.stack([intensities, magnitudes]).reshape(2, -1, len(_LC2_PATCH_OFFSETS_MM)).swapaxes(0, 1)
        regressors = regressors - regressors.mean(2, keepdims=True)
        gram_matrices = regressors @ regressors.swapaxes(1, 2) + _LC2_RIDGE * np.eye(2)
        coefficients = np.linalg.solve(gram_matrices, regressors @ self._patches[..., None])
        fitted_patches = (coefficients * regressors).sum(1)

        derivatives = 2 * (self._patches - fitted_patches) * coefficients.swapaxes(0, 1)
        intensity_derivatives, magnitude_derivatives = derivatives.reshape(2, -1, 1)
        gradients = intensity_derivatives * intensity_gradients + magnitude_derivatives * magnitude_gradients
        return Similarity(float((fitted_patches * self._patches).sum()), gradients)
