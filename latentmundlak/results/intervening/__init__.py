"""Interventions on a fitted model, and their averages over its rows. `effects` and `interpret` are built on them."""
