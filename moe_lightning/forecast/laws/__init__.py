"""Scaling laws, their errors, and the best model that they give for a budget."""
