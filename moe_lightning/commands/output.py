"""What the verbs print, and what they keep libraries from printing."""

import json
import logging
import math
import os
import re
import sys
import threading
import warnings
from collections.abc import Mapping
from typing import Any

from moe_lightning.errors import SetupWarning


def hush_libraries() -> None:
    """Show our own warnings as one line each, and no library's unless MOE_LIGHTNING_DEBUG is set."""
    if os.environ.get("MOE_LIGHTNING_DEBUG"):
        return
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.disable(logging.WARNING)
    shown: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        first_process = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"
        if issubclass(category, SetupWarning) and first_process and str(message) not in shown:
            shown.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    def report_thread_failure(failure: threading.ExceptHookArgs) -> None:
        # TensorBoard's writer raises its error again in the main thread, which makes a message of it.
        if not type(failure.thread).__module__.startswith("tensorboard"):
            threading.__excepthook__(failure)

    warnings.showwarning = show
    threading.excepthook = report_thread_failure


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(result: Mapping[str, Any]) -> None:
    """Print one strict JSON object: a number that is not finite becomes null."""
    print(json.dumps(_finite(result), indent=2))


def print_fields(fields: Mapping[str, Any]) -> None:
    """Print names and values in two columns, leaving out those that are None."""
    rows = {name.replace("_", " "): value for name, value in fields.items() if value is not None}
    width = max(map(len, rows))
    for name, value in rows.items():
        text = f"{value:,}" if type(value) is int else f"{value:.4f}" if type(value) is float else value
        print(f"{name:<{width}}  {text}")


def printable(text: str) -> str:
    """`text` with the control characters that a terminal would obey written out as escapes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
