"""Sums and means by group."""

import numpy as np
from scipy import sparse


def summing_matrix(codes: np.ndarray, size: int, weights: np.ndarray | None = None) -> sparse.csc_array:
    """The sparse matrix that adds up the rows with equal codes."""
    entries = np.ones(len(codes)) if weights is None else weights
    return sparse.csc_array((entries, codes, np.arange(len(codes) + 1)), shape=(size, len(codes)))


def means_by(values: np.ndarray, codes: np.ndarray, size: int, weights: np.ndarray | None = None) -> np.ndarray:
    """The mean of the rows with each code. It is zero where there are none."""
    totals = np.bincount(codes, weights, size).reshape(-1, *[1] * (values.ndim - 1))
    return np.asarray(summing_matrix(codes, size, weights) @ values / np.where(totals > 0, totals, 1))
