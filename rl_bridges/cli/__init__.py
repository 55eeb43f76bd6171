"""Implements the `rl-bridges` command."""
