"""To be deleted."""

from typing import Any

from moe_lightning.config.trainer import TrainerConfig


def precision_name(trainer: dict[str, Any]) -> str:
    return TrainerConfig.from_dict(trainer).precision_name


def validation_interval(trainer: dict[str, Any]) -> int:
    return TrainerConfig.from_dict(trainer).validation_interval
