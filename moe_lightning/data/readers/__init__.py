"""From files to documents. `documents.py` is the way in, and chooses a reader by the format."""
