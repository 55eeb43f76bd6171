"""Builds a trainer with settings that follow from the env, and offers it to the command line."""
