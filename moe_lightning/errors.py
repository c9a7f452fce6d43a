"""The ways in which the package speaks up about a user's settings or files."""

import logging
import warnings

NOTES = logging.getLogger("moe_lightning")


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the cure, in a line or two."""

    exit_status = 1


class SetupWarning(UserWarning):
    """A setup that runs, but probably not as the user meant it to."""


def warn(message: str) -> None:
    warnings.warn(message, SetupWarning, stacklevel=2)


def note(message: str) -> None:
    """Say what was chosen for the user. The command line shows it, and Python does if logging is set up."""
    NOTES.info(message)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_positive(settings: object, prefix: str, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(value is None or 0 < value < float("inf"), f"{prefix}.{name} must be above 0, not {value}")


def describe_os_error(error: OSError) -> str:
    """As in "runs/a/config.yaml: No space left on device"."""
    if error.filename is None or error.strerror is None:
        return str(error)
    return f"{error.filename}: {error.strerror}"
