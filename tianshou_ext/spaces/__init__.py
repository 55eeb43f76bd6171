"""Wraps vector envs so that they give encoded and normalised observations."""
