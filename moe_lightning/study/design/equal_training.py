"""Gives every arm as much training as the baseline, whatever its batch, its context and its tokenizer."""

from moe_lightning.config.layers import expand, is_set
from moe_lightning.runs.comparing import BITS_PER_BYTE, Unit
from moe_lightning.study.design.arms import Arm
from moe_lightning.study.design.definition import ArmDefinition

STEPS = "trainer.max_steps"


def has_own_steps(definition: ArmDefinition) -> bool:
    return is_set(expand(definition.overrides), STEPS)


def amount_in_a_step(arm: Arm, unit: Unit) -> float:
    """Bytes of text between tokenizers, and otherwise tokens. Padding does not count."""
    tokens = arm.tokens_per_step * arm.text.filled_share
    if unit != BITS_PER_BYTE:
        return tokens
    assert arm.text.bytes_per_token is not None  # a study has opened its arms' data
    return tokens * arm.text.bytes_per_token


def equal_steps(arm: Arm, other: Arm, other_steps: int, unit: Unit) -> int:
    """The steps in which `arm` reads as much as `other` does in `other_steps`."""
    return max(1, round(other_steps * amount_in_a_step(other, unit) / amount_in_a_step(arm, unit)))
