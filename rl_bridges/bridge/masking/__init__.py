"""Finds the masks and roles that limit actions, and works out which actions are legal."""
