"""Ladders drawn from known laws."""

from dataclasses import replace

import numpy as np

from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.laws.law import FinishedRun, Law
from moe_lightning.forecast.question import Budget, Question
from moe_lightning.forecast.table import TableRow, families_of

DENSE = Law(E=0.9, A=12.0, alpha=0.35, B=150.0, beta=0.42)
MOE = replace(DENSE, A=12.0 / 2**0.35)  # as a dense model of twice the size
CHINCHILLA = Law(1.82, 482.0, 0.348, 2085.0, 0.366)
SIZES, TOKENS = (1e4, 2e4, 4e4, 8e4), (5e5, 1e6, 2e6)


def ladder(law, noise=0.0, seed=0, sizes=SIZES, tokens=TOKENS):
    random = np.random.default_rng(seed)
    return [
        FinishedRun(n, d, float(law.loss(n, d) * np.exp(random.normal(0, noise))), 6 * n * d)
        for n in sizes
        for d in tokens
    ]


def table(families):
    rows = [
        f"{name},{run.active_parameters:.0f},{run.tokens:.0f},{run.val_loss:.6f}\n"
        for name, runs in families.items()
        for run in runs
    ]
    return "family,active_parameters,tokens,val_loss\n" + "".join(rows)


def forecast_of_table(families, budget, limit=None, rate=None, total=None):
    """`total` has a family's total parameters over its active ones."""
    rows = [
        TableRow(1, name, *run.scale, (total or {}).get(name, 1) * run.active_parameters, run.val_loss)
        for name, runs in families.items()
        for run in runs
    ]
    return Forecast(families_of(rows, rate), "dense", Question(Budget.parse(str(budget)), limit, rate))
