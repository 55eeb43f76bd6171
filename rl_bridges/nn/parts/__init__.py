"""Holds the network for each kind of part of a space."""
