"""Image simulation for the head phantom: a CT in one frame of reference, and a moved, distorted MR in another."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from pipeline.core.filters import gaussian_smooth
from pipeline.core.grid import AXIAL_DIRECTION, Grid
from pipeline.core.interpolation import sample_volume
from pipeline.core.painting import generate_smooth_noise
from pipeline.core.resampling import resample_volume
from pipeline.core.transforms import DisplacementFieldTransform, RigidTransform, Transform
from pipeline.core.vectors import compute_norms
from pipeline.core.volume import Volume
from pipeline.head.phantom.anatomy import paint_head
from pipeline.head.phantom.protocols import PROTOCOLS, SAGITTAL_ACQUISITION_DIRECTION, Contrast, Resolution
from pipeline.head.phantom.tissues import Tissue, get_tissue_intensities
from pipeline.structures.contours import extract_contours
from pipeline.structures.roi import Roi

# The names of the independent random streams. They are part of the seeds, so changing one changes every phantom.
_POSITION_STREAM = "table"
_MOTION_STREAM = "motion"
_LANDMARK_STREAM = "landmarks"
_TILT_STREAM = "{contrast}"
_NOISE_STREAM = "noise {contrast}"

_QUICK_TISSUE_SPACING_MM = 1.6
_TISSUE_SPACING_MM = 1.0
_MAX_MR_OFFSET_MM = 50
_MR_TILT_SIGMA_DEGREES = 4
_MR_CENTER_IN_CT_MM = (0, 0, -15.0)
_POINT_SPREAD_SIGMA_VOXELS = 0.45
_MAX_THIN_SLICE_MM = 1.5
_CT_NOISE_HU = 4
_MR_NOISE = 18
_MR_TEXTURE_AMPLITUDE = 0.06
_MR_BIAS_FIELD_AMPLITUDE = 0.15
# These apply to an adult, and are scaled by `HeadPhantom.size`.
_FIELD_OF_VIEW_TOP_MM = 92
_WARP_RADIUS_MM = 90
_LANDMARK_RADIUS_MM = 95
_LANDMARK_MARGIN_MM = 6
_CANDIDATES_PER_LANDMARK = 40


class _RoiDefinition(NamedTuple):
    name: str
    tissue: Tissue
    interpreted_type: str
    color: tuple[int, int, int]


_ROI_DEFINITIONS = (
    _RoiDefinition("Ventricles", Tissue.VENTRICLE, "ORGAN", (0, 160, 255)),
    _RoiDefinition("GTV", Tissue.TUMOR, "GTV", (255, 0, 0)),
)


@dataclass(frozen=True)
class HeadPhantom:
    """A synthetic patient. Equal field values always give identical images."""

    seed: int = 0
    size: float = 1.0  # 1 for an adult, about 0.75 for a small child
    resolution: Resolution | str = Resolution.STANDARD
    rotation_degrees: float = 12.0  # of the head between CT and MR, about a random axis
    warp_mm: float = 2.0  # the root mean square of the MR distortion within the head
    has_metal: bool = False
    fixed_contrast: Contrast | str = Contrast.CT  # acquired without motion or distortion, in the CT's coordinates

    @cached_property
    def tissues(self) -> Volume:
        """The map of `Tissue` labels, in CT coordinates."""
        spacing_mm = _QUICK_TISSUE_SPACING_MM if self.resolution == Resolution.QUICK else _TISSUE_SPACING_MM
        return paint_head(self.seed, self.size, spacing_mm, self.has_metal)

    @cached_property
    def mr_to_ct(self) -> DisplacementFieldTransform:
        """The ground truth, from MR (moving) to CT (fixed) coordinates. A registration estimates its inverse."""
        rng = self._create_rng(_MOTION_STREAM)
        axis = rng.normal(size=3)
        rotation = Rotation.from_rotvec(axis / compute_norms(axis) * self.rotation_degrees, degrees=True)
        rigid = RigidTransform.from_point_pair(self._mr_center_mm, np.array(_MR_CENTER_IN_CT_MM), rotation)

        field_grid = Grid.from_center((81, 81, 81), spacing_mm=4, center_mm=self._mr_center_mm)
        displacements_mm = np.stack([_generate_warp_component(rng, field_grid) for _ in range(3)])
        is_in_head = compute_norms(field_grid.get_points() - self._mr_center_mm) < _WARP_RADIUS_MM * self.size
        displacements_mm -= displacements_mm[:, is_in_head].mean(axis=1)[:, None, None, None]
        displacements_mm *= self.warp_mm / np.sqrt((displacements_mm[:, is_in_head] ** 2).sum(axis=0).mean())
        return DisplacementFieldTransform(rigid, field_grid, displacements_mm)

    def get_grid(self, contrast: Contrast | str) -> Grid:
        """Return the grid of one series. It is axial for the fixed contrast, and otherwise slightly oblique."""
        protocol = PROTOCOLS[Resolution(self.resolution)][Contrast(contrast)]
        if contrast == self.fixed_contrast:
            height_mm = protocol.shape[0] * protocol.spacing_mm[0]
            center_z_mm = max(_FIELD_OF_VIEW_TOP_MM * self.size - height_mm / 2, -45)
            return Grid.from_center(protocol.shape, protocol.spacing_mm, (0, 0, center_z_mm))
        rng = self._create_rng(_TILT_STREAM.format(contrast=contrast))
        tilt = Rotation.from_rotvec(rng.normal(0, _MR_TILT_SIGMA_DEGREES, 3), degrees=True)
        direction = SAGITTAL_ACQUISITION_DIRECTION if protocol.is_sagittal else AXIAL_DIRECTION
        return Grid.from_center(protocol.shape, protocol.spacing_mm, self._mr_center_mm, direction @ tilt.as_matrix())

    def simulate_image(self, contrast: Contrast | str) -> Volume:
        """Simulate one series. CT has Gaussian noise. MR has tissue texture, a bias field and Rician noise."""
        rng = self._create_rng(_NOISE_STREAM.format(contrast=contrast))
        tissue_intensities = get_tissue_intensities(contrast)
        intensities = tissue_intensities[self.tissues.voxels]
        air_intensity = float(tissue_intensities[Tissue.AIR])
        if contrast == Contrast.CT:
            image = self._acquire_image(intensities, contrast, air_intensity)
            return image.with_voxels(image.voxels + _CT_NOISE_HU * rng.standard_normal(image.grid.shape, np.float32))
        texture = 1 + _MR_TEXTURE_AMPLITUDE * generate_smooth_noise(rng, self.tissues.grid, sigma_mm=4)
        image = self._acquire_image(intensities * texture, contrast, air_intensity)
        real_noise, imaginary_noise = _MR_NOISE * rng.standard_normal((2, *image.grid.shape), np.float32)
        bias_field = np.exp(_MR_BIAS_FIELD_AMPLITUDE * generate_smooth_noise(rng, image.grid, sigma_mm=60))
        return image.with_voxels(np.hypot(image.voxels * bias_field + real_noise, imaginary_noise))

    def create_rois(self, contrast: Contrast | str) -> list[Roi]:
        """Contour the ventricles and the tumor on the slices of one series."""
        rois = []
        for definition in _ROI_DEFINITIONS:
            occupancy = self._acquire_image(self.tissues.voxels == definition.tissue, contrast, fill_value=0)
            contours_mm = extract_contours(occupancy)
            rois.append(
                Roi(definition.name, contours_mm, interpreted_type=definition.interpreted_type, color=definition.color)
            )
        return rois

    def create_landmarks(self, contrast: Contrast | str, count: int = 500) -> tuple[np.ndarray, np.ndarray]:
        """Create up to `count` corresponding points, as (CT points, MR points), each (n, 3) in mm.

        The points lie in the head and away from the borders of both images.
        """
        mr_grid = self.get_grid(contrast)
        rng = self._create_rng(_LANDMARK_STREAM)
        mr_points_mm = mr_grid.index_to_physical(rng.uniform(0, mr_grid.shape, (_CANDIDATES_PER_LANDMARK * count, 3)))
        ct_points_mm = self.mr_to_ct.transform_points(mr_points_mm)
        body_mask = self.tissues.with_voxels(~np.isin(self.tissues.voxels, (Tissue.AIR, Tissue.PLASTIC)))
        is_valid = sample_volume(body_mask, ct_points_mm) > 0.99
        is_valid &= compute_norms(ct_points_mm) < _LANDMARK_RADIUS_MM * self.size
        is_valid &= mr_grid.contains_points(mr_points_mm, _LANDMARK_MARGIN_MM)
        is_valid &= self.get_grid(self.fixed_contrast).contains_points(ct_points_mm, _LANDMARK_MARGIN_MM)
        return ct_points_mm[is_valid][:count], mr_points_mm[is_valid][:count]

    def compute_mean_tre_mm(self, ct_to_mr: Transform, contrast: Contrast | str) -> float:
        """Compute the mean target registration error (TRE) of `ct_to_mr` at the landmarks."""
        ct_points_mm, mr_points_mm = self.create_landmarks(contrast)
        return float(compute_norms(ct_to_mr.transform_points(ct_points_mm) - mr_points_mm).mean())

    @cached_property
    def _mr_center_mm(self) -> np.ndarray:
        return self._create_rng(_POSITION_STREAM).uniform(-_MAX_MR_OFFSET_MM, _MAX_MR_OFFSET_MM, 3)

    def _create_rng(self, stream_name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream_name.encode()])

    def _acquire_image(self, values: np.ndarray, contrast: Contrast | str, fill_value: float) -> Volume:
        """Resample `values`, given on the tissue grid, onto the grid of a series, averaging across each slice."""
        grid = self.get_grid(contrast)
        transform = None if contrast == self.fixed_contrast else self.mr_to_ct
        sigma_mm = _POINT_SPREAD_SIGMA_VOXELS * self.tissues.grid.spacing_mm
        source = gaussian_smooth(self.tissues.with_voxels(values), sigma_mm)
        offsets = (-1 / 3, 0, 1 / 3) if grid.spacing_mm[0] > _MAX_THIN_SLICE_MM else (0,)
        offset_grids = [
            Grid(grid.shape, grid.index_to_physical((offset, 0, 0)), grid.spacing_vectors) for offset in offsets
        ]
        total = sum(resample_volume(source, offset_grid, transform, fill_value).voxels for offset_grid in offset_grids)
        return Volume(np.asarray(total / len(offsets)), grid)


def _generate_warp_component(rng: np.random.Generator, field_grid: Grid) -> np.ndarray:
    coarse_noise = generate_smooth_noise(rng, field_grid, sigma_mm=45)
    fine_noise = generate_smooth_noise(rng, field_grid, sigma_mm=17)
    return coarse_noise + 0.22 * fine_noise
