"""Factories for Tianshou's high-level experiment API."""

# Pickled experiments of release 0.1 look for it here.
from tianshou_ext.highlevel.pools import EnvPoolFactory as EnvPoolFactory
