"""Holds the networks and policies that fit any space."""
