"""Models to and from transformers, and from dense to MoE. docs/transformers.md is the manual."""
