"""Gives RLlib's default modules our encoders, heads and distributions."""
