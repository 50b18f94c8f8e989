"""The builder: a design and its priors as expressions."""
