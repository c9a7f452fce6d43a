"""What the experts learned, and whether routing is healthy. Nothing here knows of Lightning."""
