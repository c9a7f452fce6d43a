"""`compare --why`: where an MoE's gain comes from, and which kinds of token gain.

`design/controls.py` adds the arms, and `why_results.py` has the types of what is found.
"""
