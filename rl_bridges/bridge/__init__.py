"""Leads between an env and a network. `builder.py` makes a spec, and `bridge.py` applies it."""
