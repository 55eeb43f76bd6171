"""Writes and serves the folder of an exported policy. Nothing here needs torch."""
