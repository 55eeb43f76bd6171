"""Holds the envs and the sampling loop of `use_players`."""
