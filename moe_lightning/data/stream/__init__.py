"""A corpus that is tokenised while it is trained on. `corpus.py` is the way in."""
