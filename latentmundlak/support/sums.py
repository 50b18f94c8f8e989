"""Sums by group."""

import numpy as np
from scipy import sparse


def summing_matrix(codes: np.ndarray, size: int) -> sparse.csc_array:
    """The sparse matrix that adds up the rows with equal codes."""
    return sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), shape=(size, len(codes)))
