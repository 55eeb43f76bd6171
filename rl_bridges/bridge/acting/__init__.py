"""Describes the space that a network acts in, and maps its actions to those of the env."""
