"""An explanation in plain sentences. A figure has no sign where a verb says which way it goes."""

from moe_lightning.report.numbers import format_interval
from moe_lightning.report.wording import join_names
from moe_lightning.study.results import StudyResults
from moe_lightning.study.why_results import Contrast, Explanation, Gain, Part, Share


def why_sentences(results: StudyResults) -> list[str]:
    """For the verdict: each MoE's causes, and its kinds of token. Empty unless the study asks why."""
    sentences = []
    for explanation in results.why.explanations if results.why else []:
        sentences.append(summary_of_causes(explanation))
        if tokens := summary_of_tokens(explanation):
            sentences.append(tokens)
    return sentences


def name_of_step(explanation: Explanation, part: Part) -> str:
    if part.cause == "parameters":
        return "having more parameters to look things up in"
    if part.cause == "experts":
        return "making experts of them"
    return "learning the router" if explanation.learns_router else "using your router"


def state_mean(gain: Gain) -> str:
    return f"{'gains' if gain.mean >= 0 else 'costs'} {abs(gain.mean):.4f}"


def state_gain(gain: Gain) -> str:
    """A verb and its figures, as in "costs 0.0312 (0.0201 to 0.0423)"."""
    if gain.interval is None:
        return state_mean(gain)
    low, high = gain.interval
    if gain.is_gain:
        return f"{state_mean(gain)} ({format_interval((low, high))})"
    if gain.is_loss:
        return f"{state_mean(gain)} ({format_interval((-high, -low))})"
    return f"makes no clear difference (from a gain of {abs(high):.4f} to a cost of {abs(low):.4f})"


def format_share(share: Share) -> str:
    low, high = share.interval
    return f"{share.mean:z.0%} ({low:z.0%} to {high:z.0%})"


def summary_of_causes(explanation: Explanation) -> str:
    moe = explanation.moe
    dense = explanation.dense
    gain = explanation.gain
    if gain is None:
        return f"Nothing can be said of why {moe} differs from {dense}, because {explanation.missing}."
    if gain.interval is None:
        opening = f"One seed cannot say why {moe} differs from {dense}. In that seed"
    elif gain.is_gain:
        opening = f"Why {moe} gains {gain.mean:.4f} {explanation.unit} over {dense} at equal tokens"
    elif gain.is_loss:
        opening = f"{moe} loses to {dense}, so there is no gain to explain. Step by step"
    else:
        opening = f"{moe} has no clear gain over {dense} to explain. Step by step"
    steps = "; ".join(
        f"{name_of_step(explanation, each)} {state_gain(each.gain)}" for each in explanation.parts
    )
    return " ".join(filter(None, [f"{opening}: {steps}.", against_controls(explanation)]))


def against_controls(explanation: Explanation) -> str | None:
    """Whether something simpler does as well as the MoE. One seed cannot say."""
    if explanation.gain is None or explanation.gain.interval is None:
        return None
    described = {
        explanation.lookup: "the dense twin with a lookup table",
        explanation.hash: "the same experts under a hash",
    }
    clauses: dict[str, list[str]] = {}
    for name, gain in explanation.over_controls.items():
        verb = "beats" if gain.is_gain else "loses to" if gain.is_loss else "cannot be told from"
        clauses.setdefault(verb, []).append(described[name])
    findings = [f"{verb} {join_names(controls)}" for verb, controls in clauses.items()]
    return f"{explanation.moe} {', and '.join(findings)}."


def summary_of_tokens(explanation: Explanation) -> str | None:
    by_token = explanation.by_token
    if by_token is None or explanation.gain is None or explanation.gain.interval is None:
        return None
    contrasts = [
        (by_token.frequent, "frequent tokens", "rare tokens"),
        (by_token.seen, "tokens seen earlier in the window", "new tokens"),
    ]
    clear = []
    unclear = []
    for contrast, with_it, without_it in contrasts:
        if contrast is None:
            continue
        if contrast.difference.is_gain or contrast.difference.is_loss:
            clear.append(state_contrast(contrast, with_it, without_it))
        else:
            unclear.append(f"on {with_it} or on {without_it}")
    sentences = []
    if clear:
        sentences.append(
            f"Against {explanation.dense}, in nats per token, {explanation.moe} does {', and '.join(clear)}."
        )
    if unclear:
        subject = "it does better" if clear else f"{explanation.moe} does better against {explanation.dense}"
        sentences.append(f"The seeds cannot tell whether {subject} {', nor whether '.join(unclear)}.")
    return " ".join(sentences) or None


def state_contrast(contrast: Contrast, with_it: str, without_it: str) -> str:
    """The better kind comes first, since "worse on" would read as a loss where both kinds gain."""
    kinds = [
        f"on {with_it} ({state_mean(contrast.with_it)})",
        f"on {without_it} ({state_mean(contrast.without_it)})",
    ]
    if contrast.difference.is_loss:
        kinds.reverse()
    return f"better {' than '.join(kinds)}"
