"""Grids, volumes, transforms, interpolation and filters, independent of any anatomy."""
