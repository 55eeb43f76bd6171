"""Gathers the real values of a batch, in either layout, for the parts of an encoder."""
