"""Holds the factories for Tianshou's high-level experiment API."""
