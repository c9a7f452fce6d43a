"""The former name of `launcher.py`."""

from moe_lightning.launch.launcher import Launcher, LocalLauncher, Ready, RunFailed, price_steps, unfinished

__all__ = ["Launcher", "LocalLauncher", "Ready", "RunFailed", "format_duration", "price_steps", "unfinished"]


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1g} s" if seconds < 1 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"
