"""Turns an encoder's output into legal logits, Q-values and action distributions."""
