"""Defines an env runner that samples all sub-envs at once."""

from rllib_ext.runner.runner import BatchedEnvRunner

__all__ = ["BatchedEnvRunner"]
