"""Models to and from transformers, and upcycled or pruned ones. See docs/reference/transformers.md."""
