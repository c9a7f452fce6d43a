"""From finished runs to differences and verdicts."""
