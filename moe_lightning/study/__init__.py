"""Studies: several arms trained over several seeds, and a verdict on each against a baseline.

A study goes through the sub-packages in this order: `design` turns files and flags into arms, `running`
trains them, `judging` turns the finished runs into the types of `results.py`, and `reporting` shows those.
`api.py` leads it through all four. To add a caveat, write one function in `caveats.py`.
"""
