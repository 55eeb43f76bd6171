"""Holds the env-to-module connectors, and fits the user's own to encoded observations."""
