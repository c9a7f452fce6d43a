"""What a setting decides. This is declared beside the setting, and everything that compares runs reads it."""

import dataclasses
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

T = TypeVar("T")


class Effect(Enum):
    MODEL = "model"
    """It decides the function that the model computes. A continued run cannot change it."""

    FIXED = "fixed"
    """It decides the training from the first step on. A continued run cannot change it."""

    ADJUSTABLE = "adjustable"
    """It decides the training step by step. A continued run applies a change, and records it."""

    READING = "reading"
    """It says where the text lies or how its files are read. Where the text has a hash, that is compared."""

    NONE = "none"
    """It decides where a run trains or what it logs, and not its result."""

    ATTEMPT = "attempt"
    """It applies to one command and says nothing about the run, so it is never compared."""


def setting(default: T, effect: Effect, *, kept: bool = False, is_path: bool = False) -> T:
    """A dataclass field with an effect of its own. Any other field has the effect of its section.

    A continued run takes a `kept` setting from its record, unless the user gives it. This is for a default
    that depends on the machine or has changed, so that the command that began a run still continues it.
    One that `is_path` may name local files, and is followed when they move.
    """
    return dataclasses.field(default=default, metadata={"effect": effect, "kept": kept, "is_path": is_path})


def section(default: Callable[[], T], effect: Effect) -> T:
    """The same for a field whose default is made anew each time, such as a group of settings."""
    return dataclasses.field(default_factory=default, metadata={"effect": effect})


def effect_of(field: "dataclasses.Field[Any]", section: Effect) -> Effect:
    return field.metadata.get("effect", section)


def is_kept(field: "dataclasses.Field[Any]") -> bool:
    return field.metadata.get("kept", False)


def is_path(field: "dataclasses.Field[Any]") -> bool:
    return field.metadata.get("is_path", False)
