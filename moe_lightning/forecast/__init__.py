"""Dense or MoE, and how large, for a budget that one cannot try: small runs, a scaling law, and its error.

The runs come from a `ladder` that climbs toward the budget here, or from a `table`. `laws` fits them and
plans for a budget, `gathering.py` turns that into the types of `results.py`, and `reporting` shows those.
`from_ladder.py` and `from_table.py` lead a forecast through it all. To add a caveat, write one function in
`caveats.py`.
"""
