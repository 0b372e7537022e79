"""Extraction of planar contours from a volume."""

import numpy as np
from skimage.measure import find_contours

from pipeline.core.volume import Volume

_MIN_VERTEX_COUNT = 3


def extract_contours(volume: Volume, level: float = 0.5) -> tuple[np.ndarray, ...]:
    """Extract the closed contours around all values above `level`, slice by slice, with subpixel accuracy.

    Each contour is (n, 3) in LPS mm and does not repeat its first point.
    """
    contours_mm = []
    for slice_index in np.flatnonzero((volume.voxels > level).any(axis=(1, 2))):
        pixels = volume.voxels[slice_index]
        # Padding with a value below `level` closes the contours that touch the image border.
        padded = np.pad(pixels, 1, constant_values=min(pixels.min(), level - 0.5))
        for closed_polygon in find_contours(padded, level):
            vertices = closed_polygon[:-1] - 1
            if len(vertices) >= _MIN_VERTEX_COUNT:
                indices = np.insert(vertices, 0, slice_index, axis=1)
                contours_mm.append(volume.grid.index_to_physical(indices))
    return tuple(contours_mm)
