"""Keeps validation text and training text apart, in a store and in a stream alike.

`sample.py` and `calibration.py` choose the text to hold out. `excerpts.py` leaves out of the score what
training has too, and `exclusion.py` takes the scored text out of training. Both find shared passages by
`fingerprints.py`.
"""
