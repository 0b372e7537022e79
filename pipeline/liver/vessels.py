"""Segmentation of the liver's veins in a contrast-enhanced CT."""

import numpy as np
from scipy import ndimage

from pipeline.core.filters import compute_local_mean, gaussian_smooth
from pipeline.core.volume import Volume

# The parameters of the Frangi filter.
_VESSELNESS_SIGMAS_MM = (2.0, 4.0)
_FRANGI_ALPHA = 0.9
_FRANGI_BETA = 0.5
_FRANGI_GAMMA = 30.0
_MIN_VESSELNESS = 0.01
# Where the scale-normalized Laplacian is higher, the vesselness is negligible.
_MAX_LAPLACIAN = -0.1 * _FRANGI_GAMMA

# The search region: the liver without its partial-volume rim, and its concavities without bone.
_LIVER_RIM_MM = 3
_CONCAVITY_SIGMA_MM = 10
_MAX_VESSEL_HU = 300

# Enhancement is measured against the local mean of the parenchyma.
_PARENCHYMA_HALF_RANGE_HU = 30
_PARENCHYMA_SIGMA_MM = 15
_MIN_ENHANCEMENT_HU = -10
_PEAK_ENHANCEMENT_PERCENTILE = 99
_MIN_PEAK_ENHANCEMENT_HU = 15.0
_BRANCH_ENHANCEMENT_FRACTION = 0.3
_TRUNK_ENHANCEMENT_FRACTION = 0.6

_LESION_SIGMA_MM = 4
_LESION_CORE_THRESHOLD = 0.7
_LESION_MARGIN_THRESHOLD = 0.03
_MIN_LESION_VOLUME_MM3 = 1000
_MIN_LESION_ELLIPSOID_FILL = 0.78
_MAX_LESION_ELONGATION = 2.5
_MIN_LESION_FRACTION_IN_LIVER = 0.95


def compute_vesselness(image: Volume, mask: np.ndarray, sigma_mm: float) -> np.ndarray:
    """Compute Frangi's vesselness of bright tubes, from 0 to 1, inside `mask`. The voxels must be isotropic."""
    smoothed = gaussian_smooth(image, sigma_mm).voxels
    scale = (sigma_mm / image.grid.spacing_mm[0]) ** 2
    mask = mask & (ndimage.laplace(smoothed) * scale < _MAX_LAPLACIAN)
    hessians = np.array([[second[mask] for second in np.gradient(first)] for first in np.gradient(smoothed)])
    eigenvalues = np.linalg.eigvalsh(scale * hessians.T)
    # In order of magnitude. The smallest eigenvalue belongs to the direction along the tube.
    smallest, middle, largest = np.take_along_axis(eigenvalues, np.abs(eigenvalues).argsort(1), 1).T
    plate_suppression = 1 - np.exp(-((middle / largest) ** 2) / (2 * _FRANGI_ALPHA**2))
    blob_suppression = np.exp(-(smallest**2) / (np.abs(middle * largest) + 1e-9) / (2 * _FRANGI_BETA**2))
    noise_suppression = 1 - np.exp(-(eigenvalues**2).sum(1) / (2 * _FRANGI_GAMMA**2))
    is_bright = (middle < 0) & (largest < 0)
    vesselness = np.zeros_like(smoothed)
    vesselness[mask] = plate_suppression * blob_suppression * noise_suppression * is_bright
    return vesselness


def _is_lesion(component_mask: np.ndarray, liver_distance_mm: np.ndarray, voxel_volume_mm3: float) -> bool:
    """Distinguish a lesion from a venous trunk: a lesion is unbranched, not elongated, and inside the liver."""
    indices = np.argwhere(component_mask)
    if len(indices) * voxel_volume_mm3 <= _MIN_LESION_VOLUME_MM3:
        return False
    standard_deviations = np.sqrt(np.linalg.eigvalsh(np.cov(indices.T)))
    # The volume, in voxels, of the solid ellipsoid that has the same covariance.
    ellipsoid_volume = 4 / 3 * np.pi * (np.sqrt(5) * standard_deviations).prod()
    return bool(
        len(indices) > _MIN_LESION_ELLIPSOID_FILL * ellipsoid_volume
        and standard_deviations[2] < _MAX_LESION_ELONGATION * standard_deviations[1]
        and (liver_distance_mm[component_mask] > 0).mean() > _MIN_LESION_FRACTION_IN_LIVER
    )


def _segment_lesions(enhancing: Volume, liver_distance_mm: np.ndarray) -> np.ndarray:
    """Find the lesions, with a margin, among the parts of the mask `enhancing` that are too thick for a branch."""
    labels, label_count = ndimage.label(gaussian_smooth(enhancing, _LESION_SIGMA_MM).voxels > _LESION_CORE_THRESHOLD)
    is_lesion = np.zeros(label_count + 1, bool)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        is_lesion[label] = _is_lesion(labels[box] == label, liver_distance_mm[box], enhancing.grid.voxel_volume_mm3)
    lesion_cores = enhancing.with_voxels(is_lesion[labels])
    return gaussian_smooth(lesion_cores, _LESION_SIGMA_MM).voxels > _LESION_MARGIN_THRESHOLD


def segment_veins(ct: Volume, liver_distance_mm: np.ndarray) -> np.ndarray:
    """Segment the enhancing tubes in the liver, and the venous trunks in the liver and its concavities.

    `liver_distance_mm` is the liver's signed distance, positive inside, on the isotropic grid of `ct`.
    """
    interior_mask = liver_distance_mm > _LIVER_RIM_MM
    smoothed_liver = gaussian_smooth(ct.with_voxels(liver_distance_mm > 0), _CONCAVITY_SIGMA_MM)
    search_mask = interior_mask | ((smoothed_liver.voxels > 0.5) & (ct.voxels < _MAX_VESSEL_HU))
    median_hu = np.median(ct.voxels[interior_mask])
    parenchyma_mask = interior_mask & (np.abs(ct.voxels - median_hu) < _PARENCHYMA_HALF_RANGE_HU)
    parenchyma_hu = compute_local_mean(ct, parenchyma_mask, _PARENCHYMA_SIGMA_MM).voxels
    enhancement_hu = (ct.voxels - parenchyma_hu) * search_mask

    # The surroundings have the value of the parenchyma here, so the filter does not respond to the liver's edge.
    enhancement = ct.with_voxels(enhancement_hu.clip(_MIN_ENHANCEMENT_HU, None))
    responses = [compute_vesselness(enhancement, search_mask, sigma_mm) for sigma_mm in _VESSELNESS_SIGMAS_MM]
    tube_mask = np.max(responses, 0) > _MIN_VESSELNESS

    peak_hu = float(np.percentile(enhancement_hu[interior_mask], _PEAK_ENHANCEMENT_PERCENTILE))
    peak_hu = max(peak_hu, _MIN_PEAK_ENHANCEMENT_HU)
    enhancing_mask = enhancement_hu > _BRANCH_ENHANCEMENT_FRACTION * peak_hu
    trunk_mask = ndimage.binary_opening(enhancement_hu > _TRUNK_ENHANCEMENT_FRACTION * peak_hu)
    lesion_mask = _segment_lesions(ct.with_voxels(enhancing_mask), liver_distance_mm)
    return ((enhancing_mask & tube_mask) | trunk_mask) & ~lesion_mask
