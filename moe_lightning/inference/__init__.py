"""A trained model at work: sampling text, and the tasks of lm-evaluation-harness."""
