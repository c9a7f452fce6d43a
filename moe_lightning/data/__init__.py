"""From a source's name to batches: sources, readers, tokenize, and then a store or a stream.

`corpus.py` is the interface of the last two. Only `datamodule` and `loaders` import torch.
"""
