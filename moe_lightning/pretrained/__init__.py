"""Reads the files of a transformers model, for `import` and `analyze`. No code that comes with it is run."""
