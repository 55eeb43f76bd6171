"""`use_spaces`, `SpaceNet`, normalisation and their parts."""
