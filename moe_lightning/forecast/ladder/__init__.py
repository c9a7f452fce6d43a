"""A ladder: each family of models trained at several widths, for several numbers of tokens."""
