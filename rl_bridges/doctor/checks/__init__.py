"""Looks for faults in what an env declares and returns, and suggests a fix for each."""
