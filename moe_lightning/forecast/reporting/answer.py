"""The answer of a forecast: what to train, which family wins, and the caveats."""

from collections.abc import Iterable, Mapping

from moe_lightning.forecast.counts import format_about
from moe_lightning.forecast.laws.frontier import MAX_COMPUTE_RATIO, NEARLY_BEST
from moe_lightning.forecast.question import Unit
from moe_lightning.forecast.results import AgainstBaseline, ForecastResults, LadderNeeded, PlanResults
from moe_lightning.report.caveats import caveat_sections
from moe_lightning.report.numbers import format_duration, format_interval, format_ratio
from moe_lightning.report.sections import Section
from moe_lightning.report.verdicts import state_difference, state_verdict, why_no_verdict_on_time
from moe_lightning.study.results import FillingSize


def format_cost(flops: float | None, seconds: float | None) -> str:
    """The time if that is known, and otherwise the FLOPs."""
    return format_duration(seconds) if seconds else f"{flops:.3g} FLOPs"


def format_budget(budget: Mapping[Unit, float]) -> str:
    return format_cost(budget.get("flops"), budget.get("seconds"))


def format_range(ends: Iterable[str]) -> str:
    return " to ".join(dict.fromkeys(ends))


def conclusion_sections(results: ForecastResults) -> list[Section]:
    """In the terminal's order, in which the answer comes last."""
    caveats = caveat_sections(results.caveats, highlighted=True)
    return [*caveats, verdict_section(results)] if results.budget else caveats


def verdict_section(results: ForecastResults) -> Section:
    lead = ""
    points = []
    if results.lowest:
        # Where the runs cannot tell two families apart, the plan is still that of the lower forecast.
        lead = plan_sentence(results.lowest, results.plans[results.lowest])
    for name, plan in results.plans.items():
        if plan.held_back_by:
            points.append(held_back_sentence(name, plan))
    for name, family in results.families.items():
        if family.ladder_needed:
            points.append(no_plan_sentence(name, family.ladder_needed))
    for name, against in results.comparisons.items():
        if against.verdict:
            points.append(comparison(results, name, against))
    with_laws = [family for family in results.families.values() if family.law]
    if idle := results.launch_bound:
        points.append(no_verdict_on_time(idle))
    elif len(with_laws) > 2 and results.winner:
        points.append(f"{results.winner} wins against every other family.")
    elif len(with_laws) > 2 and results.lowest:
        points.append(f"{results.lowest} has the lowest forecast, but at least one other may be as good.")
    if not points and len(results.families) > 1:
        points.append("There is no verdict. It needs a plan for the baseline, and one for another family.")
    return Section(
        "Verdict", lead=lead or "There is no plan for this budget.", points=points, highlighted=True
    )


def plan_sentence(name: str, plan: PlanResults) -> str:
    width = f" (width {plan.width})" if plan.width else ""
    sentence = (
        f"Train {name} with about {format_about(plan.active_parameters)} active parameters{width} on "
        f"{format_about(plan.tokens)} tokens, and expect a loss of {plan.val_loss:.2f} "
        f"({format_interval(plan.interval, '.2f')})."
    )
    if plan.parameter_range:
        smallest, largest = map(format_about, plan.parameter_range)
        if plan.parameter_range[1] > 1.1 * plan.parameter_range[0]:
            sentence += f" Sizes from {smallest} to {largest} come within {NEARLY_BEST:.0%} of that."
    return sentence


def held_back_sentence(name: str, plan: PlanResults) -> str:
    cause = "would need more tokens a parameter than any of its runs had"
    if plan.held_back_by == "data":
        cause = "would repeat the data too often. Give it more data"
    return f"{name}'s plan spends only {format_cost(plan.flops, plan.seconds)}, because more {cause}."


def no_verdict_on_time(idle: Mapping[str, FillingSize]) -> str:
    batch_size = max(size.batch_size for size in idle.values())
    width = max(size.width for size in idle.values())
    reason = why_no_verdict_on_time(idle, batch_size, width)
    return f"No verdict on time. {reason} Raise the budget or --data.batch_size, or give the budget in FLOPs."


def comparison(results: ForecastResults, name: str, against: AgainstBaseline) -> str:
    assert results.budget and against.verdict and against.interval and against.difference is not None
    (unit,) = results.budget
    verdict = state_verdict(against.verdict, name, results.baseline)
    sentences = [f"{verdict}: {state_difference(against.difference, against.interval)}."]
    if against.leverage and against.leverage_interval:
        measure = "FLOPs"
        if unit == "seconds":
            measure = "assumed time" if results.flops_per_second else "time"
        sentences.append(
            f"Its leverage in {measure} over the best {results.baseline} model is {against.leverage:.1f} "
            f"({format_interval(against.leverage_interval, '.1f')})."
        )
    if against.crossing:
        sentences.append(
            f"The laws cross at about {format_budget({unit: float(f'{against.crossing:.2g}')})}, "
            f"above which {against.lower_above_crossing} has the lower loss."
        )
    return " ".join(sentences)


def no_plan_sentence(name: str, needed: LadderNeeded) -> str:
    sizes = ", ".join(map(format_about, needed.active_parameters))
    tokens = ", ".join(map(format_about, needed.tokens))
    return (
        f"No plan for {name}: the budget is {format_ratio(needed.compute_ratio)} times its largest run, "
        f"and the limit is {MAX_COMPUTE_RATIO}. This ladder would serve, for "
        f"{format_cost(needed.flops, needed.seconds)}: {sizes} parameters, each on {tokens} tokens."
    )
