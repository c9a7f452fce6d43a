"""A run's record, its folder and its checkpoints, and how they are read back."""
