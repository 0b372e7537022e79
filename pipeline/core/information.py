"""Histogram-based mutual information, for quality metrics and for ranking candidates."""

import numpy as np
from scipy.special import entr


def compute_mutual_information(first: np.ndarray, second: np.ndarray, bin_count: int = 32) -> float:
    """Compute the mutual information in nats of two arrays of equal shape with values in [0, 1]."""
    joint_bins = _quantize_values(first, bin_count) * bin_count + _quantize_values(second, bin_count)
    joint_histogram = np.bincount(joint_bins, minlength=bin_count**2).reshape(bin_count, bin_count)
    joint_probabilities = joint_histogram / max(first.size, 1)
    first_entropy = entr(joint_probabilities.sum(axis=1)).sum()
    second_entropy = entr(joint_probabilities.sum(axis=0)).sum()
    return float(first_entropy + second_entropy - entr(joint_probabilities).sum())


def _quantize_values(values: np.ndarray, bin_count: int) -> np.ndarray:
    return (values.ravel() * bin_count).astype(int).clip(0, bin_count - 1)
