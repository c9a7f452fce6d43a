"""Faster ways to compute what `model/` states.

`fast_path.py` says when a kernel may run, `paths.py` which one, and `usage.py` which ones did.
"""
