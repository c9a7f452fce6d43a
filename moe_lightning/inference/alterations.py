"""What `evaluate` reports beside the harness's results."""

from dataclasses import dataclass


@dataclass
class Alterations:
    """How the tasks' texts had to be changed for this model."""

    context_length: int
    requests: int = 0
    cut_requests: int = 0  # they lost their beginning, such as some solved examples
    unknown_characters: int = 0  # that a character model never saw
