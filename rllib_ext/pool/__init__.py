"""`use_envpool` and its parts. Checkpoints name the classes here, so they keep their module paths."""
