"""A model and its fit in one file, which holds data and no code."""

from latentmundlak.storage.cache import cached_fit
from latentmundlak.storage.fingerprint import Request
from latentmundlak.storage.fits import load, save

__all__ = ["Request", "cached_fit", "load", "save"]
