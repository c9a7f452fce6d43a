"""The one transformer, dense or Mixture-of-Experts. Nothing here knows of Lightning."""
