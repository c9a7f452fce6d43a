"""Sharding over processes, applied to the model from outside."""
