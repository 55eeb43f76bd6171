"""Turns a checkpoint into a policy, an export or a video."""
