"""Compiles a space once into a tree of nodes, which check, diff, pad and flatten."""
