"""Says when a validation loss owes too much to text that was trained on."""

MAX_OVERLAP = 0.01


def describe_leak(overlap: float | None) -> str | None:
    """How much trained text is scored, if that matters. It cannot be with `holdout: sample`."""
    if overlap is None or overlap <= MAX_OVERLAP:
        return None
    return f"{overlap:.1%} of the validation text is also trained on"
