"""Studies: several arms trained over several seeds, and a verdict on each against a baseline."""
