"""A corpus that is tokenised once and kept in the cache. `corpus.py` is the way in."""
