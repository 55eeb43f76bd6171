"""A space compiled once into a tree of nodes: check, diff, pad, flatten."""
