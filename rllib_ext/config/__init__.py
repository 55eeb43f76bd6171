"""Holds the three `use_` calls, which put the parts of this package into a config."""
