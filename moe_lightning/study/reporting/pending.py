# type: ignore
"""Gives results their unit and measure, until `study/results.py` has them."""

from moe_lightning.study import results

if not hasattr(results.StudyOutline, "amount"):
    outline = results.StudyOutline
    outline.unit = "nats per token"
    outline.measure = "tokens"
    outline.amount = lambda self, name, tokens=None: self.arms[name].tokens if tokens is None else tokens
    outline.have_same_training = lambda self, a, b: results.have_same_tokens(self.arms[a], self.arms[b])
    outline.what_differs = lambda self, name: None
    results.ArmResults.at_equal_flops = None
    results.ArmResults.equal_flops = False
