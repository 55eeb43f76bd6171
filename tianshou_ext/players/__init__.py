"""Holds the vector env for games of many players."""
