"""From a source's name to its files, local or remote."""
