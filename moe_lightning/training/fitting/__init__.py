"""`fit`: from a config to a trained run in its folder."""
