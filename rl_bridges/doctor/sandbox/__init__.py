"""Runs an env in child processes, repeatably and under a time limit."""
