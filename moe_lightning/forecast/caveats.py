"""What a reader must know before trusting a law or a plan.

To add a caveat, write a function here that yields a `Caveat` wherever it applies, and mark it with
`@of_forecast`. The report lists caveats in the order of this file.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moe_lightning.forecast.ladder.runs import Ladder
from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.laws.frontier import MAX_COMPUTE_RATIO
from moe_lightning.forecast.results import Prediction
from moe_lightning.forecast.table import TableRow
from moe_lightning.launch.planned import bypasses_of, summaries_of
from moe_lightning.report.caveats import (
    Caveat,
    CaveatChecks,
    causality_unchecked,
    data_leaks,
    fast_paths_bypassed,
)
from moe_lightning.report.numbers import format_count, format_ratio
from moe_lightning.study.design.arms import Arm
from moe_lightning.study.design.search import edge_of

POOR_FIT = 0.015
POOR_BACKTEST = 0.05
ONE_RATIO = 0.2  # the spread of ln(tokens / parameters) below which their effects cannot be told apart
FAR_RATIO = 2


@dataclass(frozen=True)
class Evidence:
    """A forecast, and where its runs came from: a ladder, or the rows of a table."""

    forecast: Forecast
    ladder: Ladder | None = None
    rows: Sequence[TableRow] = ()
    predictions: list[Prediction] | None = None

    def ladder_arms(self) -> Iterator[tuple[Ladder, Arm]]:
        if self.ladder:
            for arm in self.ladder.study.arms:
                yield self.ladder, arm


of_forecast = CaveatChecks[Evidence]()


@of_forecast
def rows_without_a_loss(evidence: Evidence) -> Iterator[Caveat]:
    lines = [row.line for row in evidence.rows if row.val_loss is None]
    if lines:
        yield Caveat(f"Left out {len(lines)} run(s) without a loss, from line {lines[0]} on.")


@of_forecast
def leaked_data(evidence: Evidence) -> Iterator[Caveat]:
    if evidence.ladder and evidence.ladder.study.leak:
        yield data_leaks(evidence.ladder.study.leak)


@of_forecast
def ladder_repeats_data(evidence: Evidence) -> Iterator[Caveat]:
    if evidence.ladder is None:
        return
    passes = evidence.ladder.study.passes(evidence.ladder.rungs.tokens[-1])
    if passes and passes > 1:
        yield Caveat(
            f"The ladder makes {passes:.3g} passes over the data, which the law takes for new tokens."
        )


@of_forecast
def no_tuning(evidence: Evidence) -> Iterator[Caveat]:
    if evidence.ladder and not any(arm.trials for arm in evidence.ladder.study.arms):
        yield Caveat(
            "The rates are scaled, not tuned. --learning_rates, or a search, tunes every family alike."
        )


@of_forecast
def diverged_runs(evidence: Evidence) -> Iterator[Caveat]:
    for ladder, arm in evidence.ladder_arms():
        diverged = [run for run in ladder.rungs_of(arm) if run.loss is None]
        if diverged:
            yield Caveat(
                f"{len(diverged)} of {arm.name}'s runs diverged, and are not in its law. "
                "Its plan may diverge too."
            )


@of_forecast
def unchecked_causality(evidence: Evidence) -> Iterator[Caveat]:
    for ladder, arm in evidence.ladder_arms():
        if any(summary.get("causality_unchecked") for summary in summaries_of(ladder.rungs_of(arm))):
            yield causality_unchecked(arm.name)


@of_forecast
def bypassed_fast_paths(evidence: Evidence) -> Iterator[Caveat]:
    if not evidence.forecast.question.rests_on_measured_time:
        return
    for ladder, arm in evidence.ladder_arms():
        if reasons := bypasses_of(ladder.rungs_of(arm)):
            yield fast_paths_bypassed(arm.name, reasons)


@of_forecast
def best_trial_at_an_edge(evidence: Evidence) -> Iterator[Caveat]:
    for ladder, arm in evidence.ladder_arms():
        best = ladder.best_trial(arm)
        if best is None:
            continue
        for key, value in best.settings.items():
            tried = [trial.settings[key] for trial in arm.trials if key in trial.settings]
            if edge := edge_of(value, None, tried):
                yield Caveat(
                    f"The best {key} of {arm.name}, {value:g}, is the {edge} that was tried. "
                    "Try values beyond it."
                )


@of_forecast
def families_without_a_law(evidence: Evidence) -> Iterator[Caveat]:
    for name, reason in evidence.forecast.why_no_law.items():
        yield Caveat(f"{name} has no law: {reason}.")


@of_forecast
def assumed_times(evidence: Evidence) -> Iterator[Caveat]:
    if rate := evidence.forecast.question.flops_per_second:
        yield Caveat(
            f"Times are assumed, not measured: {rate:.3g} FLOPs a second for every model. "
            "At equal FLOPs a real MoE is usually the slower."
        )


@of_forecast
def poor_fit(evidence: Evidence) -> Iterator[Caveat]:
    for name, predictor in evidence.forecast.predictors.items():
        fit = predictor.fit
        if fit.scatter > POOR_FIT:
            worst = int(np.argmax(abs(fit.residuals)))
            yield Caveat(
                f"{name}'s law fits poorly: its runs scatter by {fit.scatter:.1%}. The furthest, "
                f"{format_count(fit.parameters[worst])} parameters on {format_count(fit.tokens[worst])} "
                f"tokens, is {math.expm1(-fit.residuals[worst]):+.1%} off. "
                "Runs that are very short or badly tuned do this."
            )


@of_forecast
def law_at_its_bounds(evidence: Evidence) -> Iterator[Caveat]:
    for name, predictor in evidence.forecast.predictors.items():
        if bounds := predictor.fit.at_bounds():
            yield Caveat(
                f"{name}'s law is at its bounds ({'; '.join(bounds)}), so its runs do not fix its shape."
            )


@of_forecast
def one_ratio_of_tokens_to_parameters(evidence: Evidence) -> Iterator[Caveat]:
    for name, predictor in evidence.forecast.predictors.items():
        if np.std(np.log(predictor.fit.tokens / predictor.fit.parameters)) < ONE_RATIO:
            yield Caveat(
                f"{name}'s runs have nearly one ratio of tokens to parameters, "
                "so they cannot show which ratio is best."
            )


@of_forecast
def missing_or_poor_backtest(evidence: Evidence) -> Iterator[Caveat]:
    for name, predictor in evidence.forecast.predictors.items():
        errors = [abs(math.expm1(each.error)) for each in predictor.held_out]
        if not errors:
            yield Caveat(
                f"{name} has too few runs for a backtest, so nothing has checked its law. Add larger runs."
            )
        elif max(errors) > POOR_BACKTEST:
            yield Caveat(f"{name}'s law missed by up to {max(errors):.1%} in its backtest.")


@of_forecast
def plan_unlike_its_runs(evidence: Evidence) -> Iterator[Caveat]:
    for name, plan in evidence.forecast.plans.items():
        fit = evidence.forecast.predictors[name].fit
        seen = fit.tokens / fit.parameters
        ratio = plan.tokens / plan.model.active_parameters
        if not seen.min() / FAR_RATIO <= ratio <= seen.max() * FAR_RATIO:
            lowest = format_ratio(seen.min())
            highest = format_ratio(seen.max())
            span = lowest if lowest == highest else f"{lowest} to {highest}"
            yield Caveat(
                f"{name}'s plan has {format_ratio(ratio)} tokens a parameter, "
                f"far from the {span} of its runs."
            )
        if plan.flops < fit.flops.min():
            yield Caveat(f"{name}'s plan is smaller than any of its runs.")


@of_forecast
def plan_repeats_data(evidence: Evidence) -> Iterator[Caveat]:
    for name, plan in evidence.forecast.plans.items():
        corpus_tokens = evidence.forecast.families[name].corpus_tokens
        longest = evidence.forecast.predictors[name].fit.tokens.max()
        if corpus_tokens and plan.tokens > max(corpus_tokens, longest):
            yield Caveat(
                f"{name}'s plan makes {plan.tokens / corpus_tokens:.3g} passes over the data, and its "
                f"ladder at most {longest / corpus_tokens:.2g}. The law takes repeated tokens "
                "for new ones, so the real loss may be higher."
            )


@of_forecast
def far_predictions(evidence: Evidence) -> Iterator[Caveat]:
    numbered = enumerate(evidence.predictions or [], 1)
    rows = [str(row) for row, prediction in numbered if prediction.compute_ratio > MAX_COMPUTE_RATIO]
    if rows:
        yield Caveat(
            f"These predictions lie beyond {MAX_COMPUTE_RATIO} times their family's largest run, where no "
            f"interval has been checked: {'row' if len(rows) == 1 else 'rows'} {', '.join(rows)}."
        )
