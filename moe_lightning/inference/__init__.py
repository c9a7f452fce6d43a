"""A trained model at work: validation, sampling text, and the tasks of lm-evaluation-harness."""
