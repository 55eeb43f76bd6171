"""The folder of an exported policy, and serving it. Nothing here needs torch."""
