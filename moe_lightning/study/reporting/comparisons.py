"""Every pair that a study judges, in one form, from which its verdict is written and drawn."""

from dataclasses import dataclass

from moe_lightning.study.results import Difference, Interval, RunGroup, StudyResults
from moe_lightning.study.time_doubts import doubt_about_time, idle_card

AT_EQUAL_FLOPS = "at equal FLOPs"
AT_EQUAL_TIME = "at equal time"
NO_DIFFERENCE = Difference(None, None, "diverged")


@dataclass(frozen=True)
class Comparison:
    name: str
    other: str
    condition: str  # as in "at equal tokens"
    difference: Difference
    by_seed: tuple[float, ...] = ()
    refusal: str = ""  # why it was not made, if it was not
    doubt: str = ""  # a fault that more seeds would not mend

    @property
    def interval(self) -> Interval | None:
        return deciding_interval(self.difference)

    @property
    def outcome(self) -> str:
        """Its verdict, or why there is none."""
        if self.refusal:
            return "not judged"
        return self.difference.verdict


def deciding_interval(difference: Difference) -> Interval | None:
    """The one that the verdict follows. At equal time it allows for the error in the step's price."""
    return difference.interval_with_price or difference.interval


def training_condition(results: StudyResults, name: str, other: str) -> str:
    is_equal = results.have_same_training(name, other)
    return f"at equal {results.measure}" if is_equal else f"on unequal {results.measure}"


def differences_by_seed(ours: RunGroup, theirs: RunGroup, difference: Difference) -> tuple[float, ...]:
    """Seeds that are not paired are set against the other side's mean."""
    if difference.mean is None:
        return ()
    others = theirs.val_losses if difference.paired else [theirs.val_loss] * len(ours.val_losses)
    pairs = zip(ours.val_losses, others, strict=True)
    return tuple(loss - other for loss, other in pairs if loss is not None and other is not None)


def at_the_end(results: StudyResults, name: str, other: str, difference: Difference) -> Comparison:
    by_seed = differences_by_seed(results.arms[name], results.arms[other], difference)
    return Comparison(name, other, training_condition(results, name, other), difference, by_seed)


def on_training(results: StudyResults) -> list[Comparison]:
    return [
        at_the_end(results, name, results.baseline, arm.difference)
        for name, arm in results.challengers.items()
    ]


def on_flops(results: StudyResults) -> list[Comparison]:
    found = []
    for name, arm in results.challengers.items():
        if matched := arm.at_equal_flops:
            by_seed = differences_by_seed(arm, matched, matched.difference)
            found.append(Comparison(name, results.baseline, AT_EQUAL_FLOPS, matched.difference, by_seed))
        elif arm.equal_flops:
            found.append(Comparison(name, results.baseline, AT_EQUAL_FLOPS, NO_DIFFERENCE))
    return found


def on_time(results: StudyResults) -> list[Comparison]:
    found = []
    for name, arm in results.challengers.items():
        if not arm.equal_time:
            continue
        pair = name, results.baseline, AT_EQUAL_TIME
        if refusal := idle_card(results, [name]):
            found.append(Comparison(*pair, NO_DIFFERENCE, refusal=refusal))
        elif matched := arm.at_equal_time:
            by_seed = differences_by_seed(arm, matched, matched.difference)
            doubt = doubt_about_time(results, name) or ""
            found.append(Comparison(*pair, matched.difference, by_seed, doubt=doubt))
        else:
            found.append(Comparison(*pair, NO_DIFFERENCE))
    return found


def with_total_twins(results: StudyResults) -> list[Comparison]:
    return [
        at_the_end(results, name, twin.arm, twin.difference)
        for name, arm in results.challengers.items()
        if (twin := arm.against_total_twin)
    ]
