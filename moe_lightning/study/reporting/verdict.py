"""A study's verdict, in sentences."""

from collections.abc import Iterator

from moe_lightning.report.numbers import format_interval
from moe_lightning.report.sections import Section
from moe_lightning.report.verdicts import state_difference, state_verdict
from moe_lightning.report.wording import counted
from moe_lightning.study.caveats import doubt_about_time, idle_card
from moe_lightning.study.judging.statistics import MAX_SEEDS
from moe_lightning.study.results import Difference, StepPrice, StudyResults, have_same_tokens


def verdict_section(results: StudyResults) -> Section:
    points = [sentence for name in results.challengers for sentence in sentences_on(results, name)]
    points += [f"Caveat: {caveat}" for caveat in results.decisive_caveats]

    note = "Validation loss minus that of the other arm, in nats per token"
    if all(arm.difference.paired for arm in results.arms.values()):
        note += f", paired over {counted(len(results.seeds), 'seed')}"
    note += ". Below zero is better."
    if len(results.caveats) > len(results.decisive_caveats):
        note += " Read it with the caveats."
    return Section("Verdict", points=points, note=note, highlighted=True)


def sentences_on(results: StudyResults, name: str) -> Iterator[str]:
    arm = results.arms[name]
    yield on_tokens(results, name, results.baseline, arm.difference)
    if arm.equal_time:
        yield on_time(results, name)
    if arm.against_total_twin:
        yield on_tokens(results, name, arm.against_total_twin.arm, arm.against_total_twin.difference)


def on_tokens(results: StudyResults, name: str, other: str, difference: Difference) -> str:
    is_equal = have_same_tokens(results.arms[name], results.arms[other])
    return comparison(name, other, "at equal tokens" if is_equal else "on unequal tokens", difference)


def on_time(results: StudyResults, name: str) -> str:
    arm = results.arms[name]
    if reason := idle_card(results, [name]):
        return f"{name} against {results.baseline} at equal time: no verdict. {reason}"
    if arm.at_equal_time is None:
        return comparison(name, results.baseline, "at equal time", Difference(None, None, "diverged"))
    difference = arm.at_equal_time.difference
    doubt = doubt_about_time(results, name)
    sentence = comparison(name, results.baseline, "at equal time", difference, doubt)
    if arm.price and not doubt:
        sentence += f" {on_price(arm.price, difference, results.baseline)}"
    return sentence


def comparison(
    name: str, other: str, condition: str, difference: Difference, doubt: str | None = None
) -> str:
    """`doubt` is a fault that more seeds would not mend, so it replaces the advice on seeds."""
    if difference.mean is None:
        return f"{name} against {other} {condition}: no verdict, because a run diverged."
    if difference.interval is None:
        return f"{name} against {other} {condition}: {difference.mean:+.4f}, but one seed gives no verdict."
    figures = state_difference(difference.mean, difference.interval, difference.paired)
    sentence = f"{state_verdict(difference.verdict, name, other)} {condition}: {figures}."
    if doubt:
        return f"{sentence} {doubt}"
    if difference.verdict != "cannot tell":
        return sentence
    if difference.seeds_to_settle:
        return f"{sentence} About {difference.seeds_to_settle} seeds would settle it."
    return f"{sentence} Even {MAX_SEEDS:,} seeds would not settle it."


def on_price(price: StepPrice, difference: Difference, baseline: str) -> str:
    sentence = (
        f"Its step costs {price.ratio:.3f} times {baseline}'s ({format_interval(price.interval, '.3f')})"
    )
    if difference.price_moves_by is not None:
        sentence += f"; that range moves the difference by at most {difference.price_moves_by:.4f}"
        if difference.verdict != "cannot tell":
            sentence += ", so the verdict holds"
    return f"{sentence}."
