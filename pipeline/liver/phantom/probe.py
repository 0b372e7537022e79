"""The beam geometry of a 3D ultrasound probe."""

from dataclasses import dataclass

import numpy as np

# The shape of an array in beam space: (elevation, azimuth, range).
BEAM_SHAPE = (56, 128, 176)


@dataclass(frozen=True)
class ProbeGeometry:
    """A fan of beams from the origin. In probe coordinates, x is lateral, y is depth and z is elevation."""

    half_elevation: float  # radians
    half_azimuth: float  # radians
    near_mm: float
    far_mm: float

    @classmethod
    def create_random(cls, rng: np.random.Generator) -> ProbeGeometry:
        """Draw a geometry from the range of abdominal probes."""
        near_mm = rng.uniform(5, 35)
        half_elevation = rng.uniform(0.35, 0.62)
        half_azimuth = rng.uniform(0.55, 0.8)
        far_mm = near_mm + rng.uniform(120, 175)
        return cls(half_elevation, half_azimuth, near_mm, far_mm)

    def get_sample_points(self, shape: tuple[int, int, int] = BEAM_SHAPE) -> np.ndarray:
        """Return the (elevation, azimuth, range, 3) sample positions in probe coordinates, in mm."""
        elevation, azimuth, range_mm = np.ix_(
            np.linspace(-self.half_elevation, self.half_elevation, shape[0]),
            np.linspace(-self.half_azimuth, self.half_azimuth, shape[1]),
            np.linspace(self.near_mm, self.far_mm, shape[2]),
        )
        x = np.sin(azimuth) * range_mm
        y = np.cos(azimuth) * np.cos(elevation) * range_mm
        z = np.cos(azimuth) * np.sin(elevation) * range_mm
        return np.stack(np.broadcast_arrays(x, y, z), axis=-1)

    def physical_to_beam_index(self, points_mm: np.ndarray) -> np.ndarray:
        """Convert (..., 3) points in probe coordinates to continuous indices into an array of `BEAM_SHAPE`."""
        x, y, z = np.moveaxis(points_mm.astype(np.float32), -1, 0)
        elevation = np.arctan2(z, y)
        azimuth = np.arctan2(x, np.hypot(y, z))
        range_mm = np.sqrt(x * x + y * y + z * z)
        coordinates = np.stack([elevation, azimuth, range_mm], axis=-1)
        lower = np.array([-self.half_elevation, -self.half_azimuth, self.near_mm])
        upper = np.array([self.half_elevation, self.half_azimuth, self.far_mm])
        return (coordinates - lower) / (upper - lower) * (np.array(BEAM_SHAPE) - 1)
