"""Turns an algorithm into a checkpoint, a served policy, an export or a video."""
