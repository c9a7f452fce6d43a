"""Sources, then documents, tokens, a store or a stream, and batches. Only `datamodule` imports Lightning."""
