"""The exact likelihood of Gaussian variables that move together through time. docs/series.md derives it."""
