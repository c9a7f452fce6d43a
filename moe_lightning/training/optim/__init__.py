"""The optimiser, its schedule and its state."""
