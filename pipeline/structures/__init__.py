"""Regions of interest (ROIs): contours, masks, distance maps, surfaces, and the conversions between them."""
