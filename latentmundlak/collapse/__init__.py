"""Passes from a log density to an equal one that is easier to sample."""
