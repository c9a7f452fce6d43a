"""Trains and times on a SLURM cluster. `launcher.py` leads, and `jobs.py` is what runs on a node."""
