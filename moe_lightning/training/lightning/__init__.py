"""Where Lightning's own way does not serve, and what we do in its place."""
