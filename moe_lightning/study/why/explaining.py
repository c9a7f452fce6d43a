"""From the finished runs of each MoE and its controls to where its gain comes from."""

import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun, summaries_of
from moe_lightning.report.wording import join_names
from moe_lightning.study.design.arms import Arm, Controls
from moe_lightning.study.running.runs import StudyRuns
from moe_lightning.study.why.gains import gain_of, share_of
from moe_lightning.study.why.token_kinds import ScoredTokens, sort_tokens
from moe_lightning.study.why.token_losses import open_data, token_losses
from moe_lightning.study.why_results import (
    ByToken,
    Cause,
    Contrast,
    Explanation,
    Part,
    TokenKind,
    WhyResults,
)

# By arm: a loss for each seed, as [seeds], or for each seed and scored token, as [seeds, tokens].
Losses = Mapping[str, np.ndarray]


def explain_study(runs: StudyRuns) -> WhyResults | None:
    """None unless the study asks why."""
    study = runs.study
    if not study.controls:
        return None
    added = [arm.name for arm in study.arms if arm.definition.is_control]
    return WhyResults(added, [explain(runs, controls) for controls in study.controls])


def explain(runs: StudyRuns, controls: Controls) -> Explanation:
    arms = {arm.name: arm for arm in runs.study.arms}
    runs_of = {name: runs.reported_runs(arms[name]) for name in controls.in_order}
    explanation = outline(controls, arms, runs.study.unit)
    diverged = [name for name, seeds in runs_of.items() if not all(run.has_finished for run in seeds)]
    if diverged:
        return replace(explanation, missing=f"a run of {join_names(diverged)} diverged")

    losses = {name: np.array([runs.loss(run) for run in seeds]) for name, seeds in runs_of.items()}
    gains = {name: gain_of(losses[name] - losses[controls.moe]) for name in controls.in_order[:-1]}
    whole = gains.pop(controls.dense)
    explanation = replace(explanation, gain=whole, parts=split_gain(controls, losses), over_controls=gains)
    try:
        tokens, by_token = score_tokens(arms[controls.moe], runs_of)
    except UserError as error:  # the parts stand without it
        return replace(explanation, missing=str(error).replace(f"{Path.cwd()}{os.sep}", ""))
    return replace(explanation, by_token=split_by_token(controls, tokens, by_token))


def outline(controls: Controls, arms: Mapping[str, Arm], unit: str) -> Explanation:
    """What is known before any loss."""
    moe = arms[controls.moe].arch
    table = arms[controls.lookup].arch.lookup
    assert table is not None
    return Explanation(
        **vars(controls),
        unit=unit,
        lookup_rows=table.rows,
        lookup_order=table.order,
        moe_has_table=moe.lookup is not None,
        learns_router=not moe.has_own_router,
        gain=None,
        parts=[],
        over_controls={},
        by_token=None,
        missing=None,
    )


def split_gain(controls: Controls, losses: Losses) -> list[Part]:
    """An MoE that routes by a hash is its own hash twin, and has no part for the router."""
    causes: list[Cause] = ["parameters", "experts", "router"]
    whole = losses[controls.dense] - losses[controls.moe]
    parts = []
    for cause, (before, after) in zip(causes, itertools.pairwise(controls.in_order), strict=False):
        part = losses[before] - losses[after]
        parts.append(Part(cause, before, after, gain_of(part), share_of(part, whole)))
    return parts


def score_tokens(moe: Arm, runs_of: Mapping[str, Sequence[PlannedRun]]) -> tuple[ScoredTokens, Losses]:
    print(f"splitting the losses of {join_names(runs_of)} by token", file=sys.stderr, flush=True)
    first_run = runs_of[moe.name][0]
    (summary,) = summaries_of([first_run])
    # One seed orders the training text for all studies, so that a token's kind does not depend on `seeds`.
    data = open_data(first_run.config.with_seed(0))
    tokens = sort_tokens(data, summary["val_tokens"], moe.tokens)
    losses = {
        name: np.stack([token_losses(run, data, tokens.ids) for run in seeds])
        for name, seeds in runs_of.items()
    }
    return tokens, losses


def split_by_token(controls: Controls, tokens: ScoredTokens, losses: Losses) -> ByToken:
    def mean_loss(name: str, chosen: np.ndarray) -> np.ndarray:
        return losses[name][:, chosen].mean(axis=1, dtype=np.float64)  # [seeds]

    def gain_by_seed(name: str, chosen: np.ndarray) -> np.ndarray:
        return mean_loss(controls.dense, chosen) - mean_loss(name, chosen)

    def contrast(has_it: np.ndarray) -> Contrast | None:
        if has_it.all() or not has_it.any():
            return None
        with_it = gain_by_seed(controls.moe, has_it)
        without_it = gain_by_seed(controls.moe, ~has_it)
        return Contrast(gain_of(with_it), gain_of(without_it), gain_of(with_it - without_it))

    kinds = []
    for frequent, seen in itertools.product((True, False), repeat=2):
        chosen = (tokens.is_frequent == frequent) & (tokens.is_seen == seen)
        if chosen.any():
            means = {name: float(mean_loss(name, chosen).mean()) for name in controls.in_order}
            gains = {name: gain_of(gain_by_seed(name, chosen)) for name in controls.in_order[1:]}
            kinds.append(TokenKind(frequent, seen, int(chosen.sum()), means, gains))
    return ByToken(
        kinds=kinds,
        frequent_ids=tokens.frequent_ids,
        frequent_share=tokens.frequent_share,
        counted_tokens=tokens.counted_tokens,
        frequent=contrast(tokens.is_frequent),
        seen=contrast(tokens.is_seen),
    )
