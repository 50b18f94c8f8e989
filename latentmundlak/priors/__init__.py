"""Defaults, Stan text and brms's addresses to one prior per parameter."""
