"""EnvPool as a Tianshou vector env."""
