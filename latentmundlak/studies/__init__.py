"""Simulated data, comparisons of estimators and their plots."""
