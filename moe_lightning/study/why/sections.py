"""An explanation as sections of a report. As in all of it, tables and charts show changes in loss."""

from moe_lightning.report.numbers import format_interval
from moe_lightning.report.sections import Estimate, IntervalChart, Row, Section, make_table
from moe_lightning.report.wording import join_names
from moe_lightning.study.results import StudyResults
from moe_lightning.study.why.wording import (
    against_controls,
    format_share,
    name_of_step,
    state_gain,
    summary_of_causes,
    summary_of_tokens,
)
from moe_lightning.study.why_results import ByToken, Explanation, Gain, Part, TokenKind


def why_sections(results: StudyResults) -> list[Section]:
    """Empty unless the study asks why."""
    sections = []
    for explanation in results.why.explanations if results.why else []:
        sections.append(causes_section(explanation))
        if explanation.gain is not None:
            sections.append(tokens_section(explanation))
    return sections


def interval_of_change(gain: Gain) -> tuple[float, float] | None:
    return None if gain.interval is None else (-gain.interval[1], -gain.interval[0])


def change_cells(gain: Gain) -> Row:
    interval = interval_of_change(gain)
    return {
        "change in loss": f"{-gain.mean:+z.4f}",
        "95% interval": format_interval(interval, "+z.4f") if interval else None,
    }


def state_change(gain: Gain) -> str:
    change, interval = change_cells(gain).values()
    return f"{change} ({interval})" if interval else f"{change}"


def estimate_of(label: str, gain: Gain, remark: str = "", sentence: str = "") -> Estimate:
    return Estimate(
        label, -gain.mean, interval_of_change(gain), state_gain(gain), remark=remark, sentence=sentence
    )


def causes_section(explanation: Explanation) -> Section:
    heading = f"Why {explanation.moe} differs from {explanation.dense}"
    whole = explanation.gain
    if whole is None:
        return Section(heading, points=[summary_of_causes(explanation)])
    estimates = [step_estimate(explanation, part) for part in explanation.parts]
    estimates.append(estimate_of("All steps together", whole))
    title = f"From {explanation.dense} to {explanation.moe}, one change at a time, in {explanation.unit}"
    rows: list[Row] = [
        {
            "step": f"{part.before} to {part.after}",
            **change_cells(part.gain),
            "share of the gain": format_share(part.share) if part.share else None,
        }
        for part in explanation.parts
    ]
    rows.append({"step": "all together", **change_cells(whole), "share of the gain": None})
    return Section(
        heading,
        charts=[IntervalChart(title, estimates, below="lower loss", above="higher loss")],
        table=make_table(rows),
        points=list(filter(None, [against_controls(explanation), on_missing_shares(explanation, whole)])),
        note=(
            f"Validation loss in {explanation.unit}, at equal tokens. Ranges are 95% intervals, paired "
            "over the seeds. The steps add up to the whole, but each is measured after those before it, and "
            "another order could give other figures."
        ),
    )


def step_estimate(explanation: Explanation, part: Part) -> Estimate:
    label = name_of_step(explanation, part).capitalize()
    remark = " ".join(filter(None, [what_changes(explanation, part), on_share(part)]))
    return estimate_of(label, part.gain, remark, f"{label} {state_gain(part.gain)}. {remark}")


def what_changes(explanation: Explanation, part: Part) -> str:
    if part.cause == "parameters":
        order = explanation.lookup_order
        key = "the last token" if order == 1 else f"the last {order} tokens"
        table = "a lookup table of"
        if explanation.moe_has_table:
            table = "more rows of its lookup table, which then has"
        return (
            f"{part.after} is {part.before} with the parameters that a token leaves idle in "
            f"{explanation.moe}, as {table} {explanation.lookup_rows:,} rows. "
            f"Each token reads one row, chosen by {key}."
        )
    if part.cause == "experts":
        rows = "those rows" if explanation.moe_has_table else "the table"
        return (
            f"{part.after} has the experts in place of {rows}. A hash picks them: a fixed rule that sends a "
            "token to the same experts wherever it stands."
        )
    router = "a router that is trained" if explanation.learns_router else "your own router"
    return f"{part.after} has the same experts as {part.before}, and {router} picks and weighs them."


def on_share(part: Part) -> str | None:
    if part.share is None:
        return None
    if part.gain.is_loss:
        return "This step takes from the gain, so the others must give more than all of it."
    if part.share.interval[0] > 1:
        return f"This step alone gives more than the whole gain: {format_share(part.share)} of it."
    return f"This step gives {format_share(part.share)} of the whole gain." if part.gain.is_gain else None


def on_missing_shares(explanation: Explanation, whole: Gain) -> str | None:
    if whole.interval is None:
        return "One seed gives no intervals, so any of these figures may be chance."
    if not whole.is_gain:
        finding = "loses to" if whole.is_loss else "has no clear gain over"
        return f"{explanation.moe} {finding} {explanation.dense}, so there is no gain to divide into shares."
    if not all(part.share for part in explanation.parts):
        return "Where a step has no share of the gain, the seeds differ too much to fix one."
    return None


def name_of_kind(kind: TokenKind) -> str:
    return f"{'frequent' if kind.frequent else 'rare'}, {'seen' if kind.seen else 'new'}"


def describe_kind(kind: TokenKind) -> str:
    frequency = "are" if kind.frequent else "are not"
    place = "stand" if kind.seen else "do not stand"
    return f"{frequency} among the commonest in training, and {place} earlier in their window"


def tokens_section(explanation: Explanation) -> Section:
    moe = explanation.moe
    heading = f"On which tokens {moe} differs from {explanation.dense}"
    by_token = explanation.by_token
    if by_token is None:
        return Section(heading, points=[f"The loss cannot be split by token: {explanation.missing}."])

    estimates = []
    rows = []
    for kind in by_token.kinds:
        share = kind.tokens / by_token.tokens
        gain = kind.gains[moe]
        controls = [f"{name} has {state_change(each)}" for name, each in kind.gains.items() if name != moe]
        remark = f"{share:.0%} of the tokens {describe_kind(kind)}. Of the controls, {join_names(controls)}."
        estimates.append(estimate_of(name_of_kind(kind).capitalize(), gain, remark))
        rows.append(
            {
                "kind": name_of_kind(kind),
                "of all tokens": f"{share:.1%}",
                "dense twin's loss": f"{kind.losses[explanation.dense]:.4f}",
                **change_cells(gain),
                "part of the whole": f"{-share * gain.mean:+z.4f}",
            }
        )
    whole = sum(kind.tokens * kind.gains[moe].mean for kind in by_token.kinds) / by_token.tokens
    title = f"{moe} against {explanation.dense} on each kind of token, in nats per token"
    return Section(
        heading,
        charts=[IntervalChart(title, estimates, below="lower loss", above="higher loss")],
        table=make_table(rows),
        points=list(filter(None, [summary_of_tokens(explanation), *definitions_of_kinds(by_token)])),
        note=(
            f"Each run's last checkpoint, on the {by_token.tokens:,} tokens that validation scored. A kind's "
            "part of the whole is its change in loss times its share of the tokens. Those parts add up to "
            f"{-whole:+z.4f} nats per token."
        ),
    )


def definitions_of_kinds(by_token: ByToken) -> list[str]:
    return [
        f"The token to be predicted is frequent if it is among the {by_token.frequent_ids:,} commonest in "
        f"training, with {by_token.frequent_share:.0%} of the {by_token.counted_tokens:,} tokens counted "
        "there. All others count as rare.",
        "It is seen if the same token stands earlier in the text that the model reads to predict it, so that "
        "it could be copied. Otherwise it is new.",
    ]
