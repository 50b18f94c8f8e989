"""Draws to labelled results: summaries, effects, predictions, cross-validation and files."""
