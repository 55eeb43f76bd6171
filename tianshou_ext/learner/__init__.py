"""Holds the replay buffers, and what builds and speeds up an algorithm."""
