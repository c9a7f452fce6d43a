"""The forecast on real runs: those of benchmarks/forecast_bank.csv."""

import math
import runpy
from pathlib import Path
from statistics import fmean


def test_the_banks_targets_lie_inside_narrow_intervals():
    bank = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/forecast_bank.py"))
    scores = list(bank["scores"](bank["read_rows"](bank["BANK"])))
    assert len(scores) == 8
    assert all(abs(math.log1p(score.error)) < score.half_width < 0.07 for score in scores)
    assert fmean(abs(score.error) for score in scores) < 0.03
