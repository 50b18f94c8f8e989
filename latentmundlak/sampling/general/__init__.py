"""The general model in PyMC, and fits through it."""
