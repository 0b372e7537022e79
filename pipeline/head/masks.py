"""Segmentation of the head in an image that may also show the shoulders, the couch and an immobilization mask."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_li

from pipeline.core.errors import InvalidInputError
from pipeline.core.filters import downsample_and_smooth, gaussian_smooth
from pipeline.core.grid import Grid
from pipeline.core.interpolation import sample_volume
from pipeline.core.morphology import fill_holes_in_planes, get_largest_component
from pipeline.core.transforms import RigidTransform
from pipeline.core.vectors import compute_norms, create_sphere_directions
from pipeline.core.volume import Volume
from pipeline.registration.pyramid import SamplingMask, reposition_volume

_MASK_SPACING_MM = 4.0
_CROP_MARGIN_MM = 10
_MIN_BODY_VOLUME_ML = 50
_MAX_BODY_RADIUS_MM = 170.0  # from the brain's center: the whole head and the upper neck

_MAX_AIR_HU = -300.0
_SOFT_TISSUE_RANGE_HU = (-30, 120.0)
_MIN_BONE_HU = 100.0  # low, since the coarse grid averages thin bone with soft tissue
_MR_THRESHOLD_FACTOR = 0.6  # of Li's threshold

_RAY_COUNT = 96
_RAY_DISTANCES_MM = np.arange(0, 120, 2.0)
_MAX_CAVITY_CANDIDATE_COUNT = 4
_MAX_CAVITY_SIZE_RATIO = 20  # of the largest candidate to the smallest
_CAVITY_SIZE_EXPONENT = 0.1  # size only decides between candidates that bone encloses about equally


@dataclass(frozen=True, eq=False)
class HeadMasks:
    """Coarse masks on a common grid, as float32 volumes of 0 and 1."""

    body: Volume  # the head and the upper neck, with the sinuses filled
    cranium: Volume  # the cranial cavity; on MR, the part of the head that is farthest from the skin
    center_mm: np.ndarray  # the centroid of `cranium`

    @cached_property
    def brain(self) -> Volume:
        """The eroded cranium, as a boolean volume."""
        return self.cranium.with_voxels(gaussian_smooth(self.cranium, sigma_mm=3).voxels > 0.95)

    @cached_property
    def sampling_mask(self) -> SamplingMask:
        """The body, with the brain as its priority voxels."""
        return SamplingMask(self.body, self.center_mm, self.brain.voxels)

    @property
    def body_points_mm(self) -> np.ndarray:
        """The (n, 3) centers of the body's voxels."""
        return self.sampling_mask.points_mm

    @property
    def is_brain(self) -> np.ndarray:
        """Whether each of `body_points_mm` lies in the brain."""
        return self.sampling_mask.is_priority

    def apply_transform(self, rigid: RigidTransform) -> HeadMasks:
        """Return the same voxels at the position to which `rigid` maps them."""
        return HeadMasks(
            body=reposition_volume(self.body, rigid),
            cranium=reposition_volume(self.cranium, rigid),
            center_mm=rigid.transform_points(self.center_mm),
        )


def _smooth_mask(mask: np.ndarray, grid: Grid, sigma_mm: float) -> np.ndarray:
    """Smooth `mask`. A threshold above 0.5 on the result erodes the mask, and one below 0.5 dilates it."""
    return gaussian_smooth(Volume(mask, grid), sigma_mm).voxels


def _compute_centroid_mm(mask: np.ndarray, grid: Grid) -> np.ndarray:
    return Volume(mask, grid).get_nonzero_points().mean(0)


def _compute_body_threshold(image: Volume, modality: str) -> float:
    if modality == "CT":
        return _MAX_AIR_HU
    intensities = np.sort(image.voxels.ravel()[::7])
    percentile_99 = intensities[int(0.99 * len(intensities))]
    return _MR_THRESHOLD_FACTOR * threshold_li(intensities.clip(0, percentile_99))


def _segment_body(image: Volume, modality: str) -> np.ndarray:
    foreground = fill_holes_in_planes(image.voxels > _compute_body_threshold(image, modality))
    # The opening removes thin objects: the couch shell, an immobilization mask, a frame, and ghosting artifacts.
    eroded = get_largest_component(_smooth_mask(foreground, image.grid, sigma_mm=4) > 0.7)
    return fill_holes_in_planes(_smooth_mask(eroded, image.grid, sigma_mm=4) > 0.2)


def _compute_bone_enclosure(ct: Volume, point_mm: np.ndarray) -> float:
    """Compute the fraction of rays from `point_mm` that hit bone, of those that do not leave the image in tissue."""
    rays_mm = point_mm + create_sphere_directions(_RAY_COUNT)[:, None] * _RAY_DISTANCES_MM[:, None]
    profiles_hu = sample_volume(ct, rays_mm, fill_value=np.nan)
    hits_bone = (profiles_hu > _MIN_BONE_HU).any(1)
    hits_air = (profiles_hu < _MAX_AIR_HU).any(1)
    is_inside_image = np.isfinite(profiles_hu).all(1)
    conclusive_count = int((hits_bone | hits_air | is_inside_image).sum())
    return hits_bone.sum() / max(conclusive_count, 1)


def _segment_ct_cranium(ct: Volume, body: np.ndarray) -> np.ndarray:
    """Return the large soft-tissue component that bone encloses best, or `body` if there is none."""
    min_hu, max_hu = _SOFT_TISSUE_RANGE_HU
    soft_tissue = body & (ct.voxels > min_hu) & (ct.voxels < max_hu)
    eroded = soft_tissue & (_smooth_mask(soft_tissue, ct.grid, sigma_mm=6) > 0.93)
    labels, _ = ndimage.label(eroded)
    sizes = np.bincount(labels[labels > 0], minlength=1)
    largest_labels = np.argsort(-sizes)[:_MAX_CAVITY_CANDIDATE_COUNT]
    candidates = [labels == label for label in largest_labels if sizes[label] > sizes.max() / _MAX_CAVITY_SIZE_RATIO]
    if not candidates:
        return body

    def compute_score(candidate: np.ndarray) -> float:
        enclosure = _compute_bone_enclosure(ct, _compute_centroid_mm(candidate, ct.grid))
        return enclosure * candidate.sum() ** _CAVITY_SIZE_EXPONENT

    dilated = _smooth_mask(max(candidates, key=compute_score), ct.grid, sigma_mm=6) > 0.04
    return fill_holes_in_planes(soft_tissue & dilated)


def _segment_mr_cranium(body: np.ndarray, grid: Grid) -> np.ndarray:
    smoothed = _smooth_mask(body, grid, sigma_mm=14)
    return smoothed > 0.88 * smoothed.max()


def segment_head(volume: Volume, modality: str) -> HeadMasks:
    """Segment the body and the cranium. Raises `InvalidInputError` if the image is empty."""
    coarse = downsample_and_smooth(volume, _MASK_SPACING_MM)
    grid = coarse.grid
    body = _segment_body(coarse, modality)
    body_volume_ml = body.sum() * grid.voxel_volume_mm3 / 1000
    if body_volume_ml < _MIN_BODY_VOLUME_ML:
        raise InvalidInputError(
            f"the image shows no object of at least {_MIN_BODY_VOLUME_ML} ml (the largest has {body_volume_ml:.1f} ml)"
        )
    cranium = _segment_ct_cranium(coarse, body) if modality == "CT" else _segment_mr_cranium(body, grid)
    center_mm = _compute_centroid_mm(cranium, grid)

    body_indices = np.argwhere(body)
    is_distant = compute_norms(grid.index_to_physical(body_indices) - center_mm) > _MAX_BODY_RADIUS_MM
    body[tuple(body_indices[is_distant].T)] = False

    box = grid.get_bounding_box(Volume(body | cranium, grid).get_nonzero_points(), margin_mm=_CROP_MARGIN_MM)
    return HeadMasks(
        body=Volume(body.astype(np.float32), grid).crop(box),
        cranium=Volume(cranium.astype(np.float32), grid).crop(box),
        center_mm=center_mm,
    )
