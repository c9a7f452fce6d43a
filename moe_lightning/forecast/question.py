"""What the user asks of a forecast: a budget, and its limits."""

import math
import re
from typing import Literal, NamedTuple

from moe_lightning.durations import parse_seconds
from moe_lightning.errors import UserError, require
from moe_lightning.forecast.counts import NUMBER, parse_count

FEWEST_FLOPS = 1e6
LARGEST_BUDGET = 1e30

Unit = Literal["flops", "seconds"]


class Budget(NamedTuple):
    amount: float
    unit: Unit

    @classmethod
    def parse(cls, text: str) -> "Budget":
        if seconds := parse_seconds(text):
            return cls(seconds, "seconds")
        found = re.fullmatch(rf"({NUMBER}) *(flops?)?", text.strip().lower())
        if found and FEWEST_FLOPS <= float(found[1]) < LARGEST_BUDGET:
            return cls(float(found[1]), "flops")
        raise UserError(
            f"--budget {text[:40]!r} is neither FLOPs nor time. Write it as in 1e20, 90s, 10min or 500h"
        )


class Question(NamedTuple):
    budget: Budget | None = None
    max_parameters: float | None = None  # in total
    flops_per_second: float | None = None  # assumed, in place of measured times

    @property
    def rests_on_measured_time(self) -> bool:
        return self.budget is not None and self.budget.unit == "seconds" and not self.flops_per_second

    @classmethod
    def parse(cls, budget: object, max_parameters: object, flops_per_second: float | None) -> "Question":
        """From the flags of these names, which a parser may have read as text or as numbers."""
        parsed_budget = None if budget is None else Budget.parse(str(budget))
        limit = None
        if max_parameters is not None:
            limit = parse_count(str(max_parameters))
            require(limit > 0, "--max_parameters must be a count from 1000, as in 500000, 1.3e9 or 7B")
            require(parsed_budget, "--max_parameters limits a plan. Give a --budget too")
        require(
            flops_per_second is None or FEWEST_FLOPS <= flops_per_second < math.inf,
            "--flops_per_second must be at least 1e6, as in 4e14",
        )
        return cls(parsed_budget, limit, flops_per_second)
