"""Defaults, Stan text and brms's addresses to one prior per parameter."""

from bambi import Prior

__all__ = ["Prior"]  # Bambi scripts write bmb.priors.Prior
