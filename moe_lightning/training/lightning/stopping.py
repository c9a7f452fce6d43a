"""Why a Trainer stops before its last step."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer

from moe_lightning.runs.folder import OUT_OF_TIME


def stop_reason(trainer: Trainer) -> str | None:
    """None if it goes on, or has taken its last step."""
    if not trainer.should_stop:
        return None
    step = trainer.global_step
    if step == trainer.estimated_stepping_batches or step < (trainer.min_steps or 0):
        return None
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    for callback in callbacks:
        if isinstance(callback, EarlyStopping) and callback.stopping_reason_message:
            return f"EarlyStopping: {callback.stopping_reason_message.partition('. Signaling')[0]}"
    seconds_left = [callback.time_remaining() for callback in callbacks if isinstance(callback, Timer)]
    if any(seconds is not None and seconds <= 0 for seconds in seconds_left):
        return OUT_OF_TIME
    return "a callback set trainer.should_stop"
