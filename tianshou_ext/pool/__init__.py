"""Offers EnvPool as a Tianshou vector env."""
