"""Morphological operations on binary masks."""

import numpy as np
from scipy import ndimage


def create_in_plane_structure(normal_axis: int) -> np.ndarray:
    """Create a 3D structuring element that is 4-connected within the planes normal to `normal_axis` only."""
    structure = np.zeros((3, 3, 3), bool)
    np.moveaxis(structure, normal_axis, 0)[1] = ndimage.generate_binary_structure(2, 1)
    return structure


def get_largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the largest connected component of `mask`, or `mask` itself if it is empty."""
    labels, component_count = ndimage.label(mask)
    if component_count == 0:
        return mask
    return labels == np.bincount(labels[mask]).argmax()


def fill_holes_in_planes(mask: np.ndarray, normal_axes: tuple[int, ...] = (0, 1, 2)) -> np.ndarray:
    """Fill the holes that are enclosed within any plane normal to one of `normal_axes`.

    Unlike 3D hole filling, this also fills a cavity that the border of the field of view cuts open.
    """
    filled_mask = mask.copy()
    for normal_axis in normal_axes:
        padding = [(0, 0) if axis == normal_axis else (1, 1) for axis in range(3)]
        unpadded_box = tuple(slice(None) if axis == normal_axis else slice(1, -1) for axis in range(3))
        background = np.pad(~mask, padding, constant_values=True)
        labels, component_count = ndimage.label(background, create_in_plane_structure(normal_axis))
        exterior_labels = np.moveaxis(labels, normal_axis, 0)[:, 0, 0]
        is_enclosed = np.ones(component_count + 1, bool)
        is_enclosed[exterior_labels] = False
        filled_mask |= is_enclosed[labels[unpadded_box]]
    return filled_mask


def find_boundaries(mask: np.ndarray) -> np.ndarray:
    """Return the elements of `mask` that are adjacent to the background. The array border is not a boundary."""
    return mask & ~ndimage.binary_erosion(mask, border_value=1)
