"""Training on Lightning: the module, the optimiser and the callbacks."""
