"""The parts of `use_envpool`. Checkpoints name the classes here, so they keep their module paths."""
