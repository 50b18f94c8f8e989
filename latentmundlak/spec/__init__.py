"""The resolved model: all that the defaults decided and the training data taught, as frozen plain data."""
