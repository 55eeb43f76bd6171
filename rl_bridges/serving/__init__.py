"""Holds what all served policies share, and evaluates any policy. It needs no torch."""
