"""Finds, checks, converts and normalises the parts of encoded observations."""
