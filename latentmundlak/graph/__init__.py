"""A design and priors to expressions, and from them a general or collapsed density."""
