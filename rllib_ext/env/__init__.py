"""Wraps RLlib's kinds of env, so that they give encoded observations and take only legal actions."""
