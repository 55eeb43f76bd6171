"""Holds the vector env of `use_envpool`, with its seeds and scores."""
