"""Why an arm gets no verdict at equal time, or why the one that it gets is not to be trusted."""

from collections.abc import Iterable

from moe_lightning.report.numbers import format_interval
from moe_lightning.report.verdicts import why_no_verdict_on_time
from moe_lightning.study.results import StudyOutline, StudyResults

TIME_TOLERANCE = 0.05


def idle_card(study: StudyOutline, names: Iterable[str]) -> str | None:
    """Why these arms get no verdict on time, if their steps or the baseline's leave the card idle."""
    sizes = {each: size for name in names for each, size in study.launch_bound(name).items()}
    if not sizes:
        return None
    batch_size = max(size.batch_size for size in sizes.values())
    width = max(size.width for size in sizes.values())
    return why_no_verdict_on_time(sizes, batch_size, width)


def doubt_about_time(results: StudyResults, name: str) -> str | None:
    """Why this arm's verdict at equal time is not to be trusted. The verdict's own sentence quotes it."""
    arm = results.arms[name]
    matched = arm.at_equal_time
    if matched is None:
        return None
    if arm.price and matched.difference.undone_by_price:
        return (
            f"The price of {name}'s step is too uncertain: {format_interval(arm.price.interval, '.3f')} "
            f"times {results.baseline}'s, which moves the difference by up to "
            f"{matched.difference.price_moves_by:.4f}. If the machine was busy, delete clock.json and "
            "repeat the command."
        )
    ours = arm.train_seconds
    theirs = matched.train_seconds
    if ours and theirs and abs(theirs / ours - 1) > TIME_TOLERANCE:
        return (
            f"The times are not equal: {results.baseline} took {theirs:.3g} s against {name}'s "
            f"{ours:.3g} s. There are too few steps to match them."
        )
    return None
