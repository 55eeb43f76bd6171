"""Holds the packed layout, which keeps only real values: as columns, and as bytes for each observation."""
