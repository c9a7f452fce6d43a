"""Trains and times planned runs, in local processes or on SLURM."""
