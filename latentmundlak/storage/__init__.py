"""A model and its fit in one file, which holds data and no code."""

from latentmundlak.storage.cache import POLICIES, cached_fit
from latentmundlak.storage.fingerprint import Request
from latentmundlak.storage.fits import load, save

__all__ = ["POLICIES", "Request", "cached_fit", "load", "save"]
