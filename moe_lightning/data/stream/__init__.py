"""A corpus that is tokenised while it is trained on."""
