"""Has one kind of space per file. `rl_bridges.spaces.tree` picks the node for a space."""
