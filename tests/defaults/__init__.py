"""What a user gets with no keyword set, against the true values of tiny envs."""
