"""`BatchedCollector` and its parts."""
