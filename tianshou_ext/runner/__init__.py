"""Defines `BatchedCollector` and its parts."""
