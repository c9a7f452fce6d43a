"""A study's verdict: the answer, and under it each comparison with the interval that decides it."""

from collections import defaultdict
from collections.abc import Iterator

from moe_lightning.report.numbers import format_interval
from moe_lightning.report.sections import Estimate, IntervalChart, Section
from moe_lightning.report.wording import counted
from moe_lightning.study.reporting.answer import (
    added_controls,
    answer,
    figures,
    state_in_full,
    subjects,
    why_no_verdict,
)
from moe_lightning.study.reporting.arms import meanings_of_twins
from moe_lightning.study.reporting.comparisons import (
    AT_EQUAL_TIME,
    Comparison,
    on_flops,
    on_time,
    on_training,
    with_total_twins,
)
from moe_lightning.study.results import StudyResults
from moe_lightning.study.why.wording import why_sentences

# A few seeds say little about the spread, so a number of seeds beyond this many times theirs is not named.
SEEDS_REACH = 10
LEAST_SEEDS = 3  # from which any number is named


def verdict_section(results: StudyResults) -> Section:
    charts: dict[str, list[Estimate]] = defaultdict(list)
    training = on_training(results)
    for each in (*training, *on_flops(results), *on_time(results), *with_total_twins(results)):
        if each.name in added_controls(results):
            continue
        remarks = list(remarks_on(each, results))
        if each in training and (differs := results.what_differs(each.name)):
            remarks.insert(0, differs)
        title = f"Loss minus that of {each.other}, {each.condition}"
        charts[title].append(estimate_of(each, " ".join(remarks), results))

    note = f"Each figure is an arm's validation loss minus the other's, in {results.unit}"
    if all(arm.difference.paired for arm in results.arms.values()):
        note += f", paired over {counted(len(results.seeds), 'seed')}"
    note += ". Below zero is better."
    if len(results.caveats) > len(results.decisive_caveats):
        note += " Read it with the caveats."
    return Section(
        "Verdict",
        lead=answer(results),
        charts=[IntervalChart(title, rows, "lower loss", "higher loss") for title, rows in charts.items()],
        points=[*(f"Caveat: {caveat}" for caveat in results.decisive_caveats), *why_sentences(results)],
        note=note,
        terms=meanings_of_twins(results),
        highlighted=True,
    )


def estimate_of(comparison: Comparison, remark: str, results: StudyResults) -> Estimate:
    mean = comparison.difference.mean
    if mean is None:
        words = f"no verdict: {why_no_verdict(comparison)}"
    elif comparison.interval is None:
        words = f"no verdict from one seed: {figures(comparison)}"
    else:
        words = f"{comparison.outcome}: {mean:+.4f} ({format_interval(comparison.interval, '+.4f')})"

    sentence = f"{state_in_full(comparison)}. {remark}".rstrip()
    is_in_answer = subjects(results) == [comparison.name] and comparison.other == results.baseline
    if is_in_answer:
        sentence = f"{comparison.condition[0].upper()}{comparison.condition[1:]}: {remark}" if remark else ""
    return Estimate(comparison.name, mean, comparison.interval, words, comparison.by_seed, remark, sentence)


def remarks_on(comparison: Comparison, results: StudyResults) -> Iterator[str]:
    if fault := comparison.refusal or comparison.doubt:
        yield fault
        return
    if comparison.outcome == "cannot tell":
        yield on_more_seeds(comparison)
    price = results.arms[comparison.name].price
    if price and comparison.difference.mean is not None and comparison.condition == AT_EQUAL_TIME:
        allowance = (
            ", and the interval allows for that range" if comparison.difference.interval_with_price else ""
        )
        yield (
            f"A step of {comparison.name} takes {price.ratio:.3f} times as long as one of {comparison.other} "
            f"({format_interval(price.interval, '.3f')}){allowance}."
        )


def on_more_seeds(comparison: Comparison) -> str:
    if not any(comparison.by_seed):
        return "The losses are the same on every seed."
    needed = comparison.difference.seeds_to_settle
    seeds = len(comparison.by_seed)
    if needed and seeds >= LEAST_SEEDS and needed <= SEEDS_REACH * seeds:
        return f"If the difference and its spread are as measured, about {needed} seeds would settle it."
    return "More seeds would narrow the interval, but these are too few to say how many would settle it."
