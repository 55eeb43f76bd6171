"""Turns a policy into an export or a video."""
