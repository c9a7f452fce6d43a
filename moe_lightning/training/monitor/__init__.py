"""What is measured of training, and how it is logged."""
