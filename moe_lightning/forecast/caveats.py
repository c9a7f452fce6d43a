"""What a reader must know before trusting a law or a plan.

To add a caveat, write a function here that yields a `Caveat` wherever it applies, and mark it with
`@of_forecast`. The report lists caveats in the order of this file.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moe_lightning.forecast.counts import format_about
from moe_lightning.forecast.ladder.runs import Ladder
from moe_lightning.forecast.laws.coefficients import SLOPE
from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.laws.frontier import ANY_RATIO, MAX_COMPUTE_RATIO, NEARLY_BEST
from moe_lightning.forecast.laws.intervals import SMALL_MODELS
from moe_lightning.forecast.laws.law import fresh_tokens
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
from moe_lightning.report.numbers import format_ratio
from moe_lightning.study.design.arms import Arm
from moe_lightning.study.design.search import edge_of

POOR_FIT = 0.02
POOR_BACKTEST = 0.05
ONE_RATIO = 0.2  # the spread of ln(tokens / parameters) below which their effects cannot be told apart
FLAT = 0.01  # of the loss, for each e-fold of compute
REPEATING = 1.05  # passes over the data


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
def no_tuning(evidence: Evidence) -> Iterator[Caveat]:
    if evidence.ladder and not any(arm.trials for arm in evidence.ladder.study.arms):
        yield Caveat(
            "The rates are scaled, not tuned. --learning_rates, or a search, tunes every family alike."
        )


@of_forecast
def diverged_runs(evidence: Evidence) -> Iterator[Caveat]:
    for ladder, arm in evidence.ladder_arms():
        diverged = [run for run in ladder.runs_of(arm) if run.loss is None]
        if diverged:
            yield Caveat(
                f"{len(diverged)} of {arm.name}'s runs diverged, and are not in its law. "
                "Its plan may diverge too."
            )


@of_forecast
def unchecked_causality(evidence: Evidence) -> Iterator[Caveat]:
    for ladder, arm in evidence.ladder_arms():
        if any(summary.get("causality_unchecked") for summary in summaries_of(ladder.runs_of(arm))):
            yield causality_unchecked(arm.name)


@of_forecast
def bypassed_fast_paths(evidence: Evidence) -> Iterator[Caveat]:
    if not evidence.forecast.question.rests_on_measured_time:
        return
    for ladder, arm in evidence.ladder_arms():
        if reasons := bypasses_of(ladder.runs_of(arm)):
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
    fit = evidence.forecast.fit
    for name in fit.names:
        if fit.scatter(name) > POOR_FIT:
            worst = int(np.argmax(abs(fit.residuals) * fit.of(name)))
            yield Caveat(
                f"{name}'s law fits poorly: its runs scatter by {fit.scatter(name):.1%}. For the furthest, "
                f"{format_about(fit.parameters[worst])} parameters on {format_about(fit.tokens[worst])} "
                f"tokens, the law's error is {math.expm1(fit.residuals[worst]):+.1%}. "
                "Runs that are very short, badly tuned or far from the best size do this."
            )


@of_forecast
def loss_does_not_fall(evidence: Evidence) -> Iterator[Caveat]:
    fit = evidence.forecast.fit
    for name in fit.names:
        if math.exp(fit.coefficients(name)[SLOPE]) < FLAT:
            yield Caveat(f"{name}'s loss hardly falls with compute, so its runs do not fix a law.")


@of_forecast
def one_ratio_of_tokens_to_parameters(evidence: Evidence) -> Iterator[Caveat]:
    fit = evidence.forecast.fit
    for name in fit.names:
        if np.std(np.log(fit.tokens / fit.parameters)[fit.of(name)]) < ONE_RATIO:
            yield Caveat(
                f"{name}'s runs have nearly one ratio of tokens to parameters, so they cannot show which "
                "ratio is best. A plan keeps to theirs."
            )


@of_forecast
def missing_or_poor_backtest(evidence: Evidence) -> Iterator[Caveat]:
    for name, held_out in evidence.forecast.predictor.held_out.items():
        worst = max((math.expm1(each.error) for each in held_out), key=abs, default=None)
        if worst is None:
            yield Caveat(
                f"{name} has too few runs for a backtest, so nothing has checked its law. Add larger runs."
            )
        elif abs(worst) > POOR_BACKTEST:
            yield Caveat(f"In its backtest, {name}'s law had an error of {worst:+.1%}.")


@of_forecast
def very_small_models(evidence: Evidence) -> Iterator[Caveat]:
    forecast = evidence.forecast
    limit = SMALL_MODELS[0]
    if (forecast.plans or evidence.predictions) and forecast.fit.parameters.max() < limit:
        yield Caveat(
            f"All runs have under {format_about(limit)} parameters. Such models can improve faster than any "
            "smaller run shows, so a loss's interval reaches further down than up."
        )


@of_forecast
def plan_at_the_edge_of_its_runs(evidence: Evidence) -> Iterator[Caveat]:
    forecast = evidence.forecast
    for name, plan in forecast.plans.items():
        frontier = forecast.frontiers[name]
        wanted = frontier.plan(forecast.budget, ANY_RATIO)
        if wanted.val_loss * (1 + NEARLY_BEST) < plan.val_loss:
            yield Caveat(
                f"{name}'s plan keeps to the {format_ratio(plan.ratio)} tokens a parameter that its runs "
                f"reach. Its law, which is a guess there, prefers {format_ratio(wanted.ratio)}. "
                "Add runs at that ratio."
            )
        if plan.flops < min(run.flops for run in forecast.families[name].runs):
            yield Caveat(f"{name}'s plan is smaller than any of its runs.")


@of_forecast
def budget_too_small(evidence: Evidence) -> Iterator[Caveat]:
    forecast = evidence.forecast
    for name, frontier in forecast.frontiers.items():
        if name not in forecast.plans and not frontier.is_too_far(forecast.budget):
            yield Caveat(f"{name} has no plan: the budget is too small for a model like those of its runs.")


@of_forecast
def repeated_data(evidence: Evidence) -> Iterator[Caveat]:
    forecast = evidence.forecast
    for name in forecast.fit.names:
        corpus_tokens = forecast.families[name].corpus_tokens or math.inf
        tokens = {"ladder": max(run.tokens for run in forecast.families[name].runs)}
        if name in forecast.plans:
            tokens["plan"] = forecast.plans[name].tokens
        longest = max(tokens, key=lambda what: tokens[what])
        if tokens[longest] > REPEATING * corpus_tokens:
            worth = fresh_tokens(tokens[longest], corpus_tokens) / corpus_tokens
            yield Caveat(
                f"{name}'s {longest} makes {tokens[longest] / corpus_tokens:.2f} passes over the data, which "
                f"the law counts as {worth:.2f} of new text. A model that memorises its data does worse."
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
