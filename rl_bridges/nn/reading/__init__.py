"""Gathers the real values of a batch, in any layout, for the parts of an encoder."""
