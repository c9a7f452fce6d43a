"""The two sentences with which a study's report begins."""

from collections.abc import Sequence

from moe_lightning.report.numbers import format_count
from moe_lightning.report.verdicts import state_difference, state_verdict
from moe_lightning.report.wording import counted, join_names
from moe_lightning.study.reporting.comparisons import Comparison, on_flops, on_time, on_training
from moe_lightning.study.results import StudyResults

LONGEST_LIST = 40  # characters; the names of a longer list are counted instead
CONTROLS = ("total", "lookup", "hash")  # kinds of twin
# By outcome: what is said of one arm, and of several.
TALLY_WORDS = {
    "wins": ("wins", "win"),
    "loses": ("loses", "lose"),
    "cannot tell": ("cannot be told from {other}", "cannot be told from {other}"),
    "one seed": ("has no verdict from one seed", "have no verdict from one seed"),
    "diverged": ("has no verdict after a divergence", "have no verdict after a divergence"),
    "not judged": ("is not judged", "are not judged"),
}


def added_controls(results: StudyResults) -> list[str]:
    """The arms that the study has only to explain a gain."""
    return results.why.added_arms if results.why else []


def subjects(results: StudyResults) -> list[str]:
    """The arms that the question is about. The others are controls, which stand below the answer."""
    names = [name for name, arm in results.challengers.items() if arm.twin not in CONTROLS]
    names = [name for name in names if name not in added_controls(results)]
    return names or list(results.challengers)


def answer(results: StudyResults) -> str:
    """The first sentence is about equal training, and the second about equal cost."""
    names = subjects(results)
    training, *costs = (
        [each for each in find(results) if each.name in names] for find in (on_training, on_flops, on_time)
    )
    if len(names) == 1:
        first = state_in_full(training[0], results.unit)
        clauses = [state_briefly(each) for cost in costs for each in cost]
    else:
        first = state_several(training, results)
        clauses = [f"{cost[0].condition}, {tally(cost)}" for cost in costs if cost]
    second = "; ".join(clauses) or scope(results)
    if results.decisive_caveats:
        second += f"; {counted(len(results.decisive_caveats), 'caveat')} below could undo this"
    return f"{first}. {second[0].upper()}{second[1:]}."


def figures(comparison: Comparison, unit: str = "") -> str:
    difference = comparison.difference
    assert difference.mean is not None
    if comparison.interval is None:
        return f"{difference.mean:+.4f} {unit}".rstrip()
    return state_difference(difference.mean, comparison.interval, difference.paired, unit)


def why_no_verdict(comparison: Comparison) -> str:
    """For a comparison that has no difference."""
    return "the steps leave the GPU idle" if comparison.refusal else "a run diverged"


def state_in_full(comparison: Comparison, unit: str = "") -> str:
    """With a unit, it also says what the figure is."""
    pair = f"{comparison.name} against {comparison.other} {comparison.condition}"
    if comparison.difference.mean is None:
        return f"{pair}: no verdict, because {why_no_verdict(comparison)}"
    difference = figures(comparison, unit)
    if unit:
        difference = f"the difference in loss is {difference}"
    if comparison.interval is None:
        return f"{pair}: {difference}, but one seed gives no verdict"
    verdict = state_verdict(comparison.outcome, comparison.name, comparison.other)
    return f"{verdict} {comparison.condition}: {difference}"


def state_briefly(comparison: Comparison) -> str:
    """For a pair that the sentence before has named."""
    if comparison.difference.mean is None:
        return f"{comparison.condition} there is no verdict, because {why_no_verdict(comparison)}"
    if comparison.interval is None:
        return f"{comparison.condition} the difference is {figures(comparison)}"
    verdict = TALLY_WORDS[comparison.outcome][0].format(other=comparison.other)
    return f"{comparison.condition} {comparison.name} {verdict}: {figures(comparison)}"


def state_several(comparisons: Sequence[Comparison], results: StudyResults) -> str:
    conditions = {each.condition for each in comparisons}
    condition = conditions.pop() if len(conditions) == 1 else f"on {results.measure} that are not all equal"
    sentence = f"Against {results.baseline} {condition}, {tally(comparisons)}"
    measured = [each for each in comparisons if each.difference.mean is not None]
    if not measured:
        return sentence
    lowest = min(measured, key=lambda each: each.difference.mean or 0)
    return (
        f"{sentence}; of all these, {lowest.name} has the lowest mean loss, "
        f"with a difference of {figures(lowest, results.unit)}"
    )


def tally(comparisons: Sequence[Comparison]) -> str:
    """As in "a and b win, and 5 arms lose"."""
    clauses = []
    for outcome, (singular, plural) in TALLY_WORDS.items():
        names = [each.name for each in comparisons if each.outcome == outcome]
        if not names:
            continue
        who = join_names(names)
        if len(who) > LONGEST_LIST:
            who = counted(len(names), "arm")
        words = singular if len(names) == 1 else plural
        clauses.append(f"{who} {words.format(other=comparisons[0].other)}")
    *first, last = clauses
    return f"{', '.join(first)}, and {last}" if first else last


def scope(results: StudyResults) -> str:
    amount = format_count(results.amount(results.baseline))
    return (
        f"that is after {results.baseline} has trained on {amount} {results.measure}, with no verdict on time"
    )
