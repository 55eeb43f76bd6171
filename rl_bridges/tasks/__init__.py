"""Turns the ways to name an env into one value, for evaluating and for training."""
