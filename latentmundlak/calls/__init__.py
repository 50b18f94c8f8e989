"""Carries out the calls of `Model`."""
