"""Brings an earlier release's forecast.json up to date."""

from pathlib import Path

from moe_lightning.runs.migrate.runs import Plain, require_readable

FORECAST_VERSION = 2


def forecast(stored: Plain, path: Path) -> Plain:
    """Version 1 left out keys that did not apply, and a leverage's interval could lack an end."""
    require_readable(stored["format_version"], FORECAST_VERSION, path)
    families = {}
    for name, family in stored["families"].items():
        if against := family.get("against_baseline"):
            against = {"backtest": None, **against}
            if None in (against.get("leverage"), *(against.get("leverage_interval") or [None])):
                against |= {"leverage": None, "leverage_interval": None}
        families[name] = {**family, "against_baseline": against}
    return {**stored, "format_version": FORECAST_VERSION, "families": families}
