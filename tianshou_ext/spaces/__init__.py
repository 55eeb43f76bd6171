"""`use_spaces` and its parts."""
