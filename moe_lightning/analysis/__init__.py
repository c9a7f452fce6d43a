"""What the experts learned, and whether routing is healthy. `analyze.py` is the place to start."""
