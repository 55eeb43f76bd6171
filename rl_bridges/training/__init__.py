"""Chooses settings for an env, and leads a framework's trainer through a whole run."""
