"""The part of a study's results that is known before any run, and with an estimate of time, its plan."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mean
from typing import Any

from moe_lightning.runs.contrasts import contrasts, describe_tokenizer
from moe_lightning.runs.record import Origin, RunRecord
from moe_lightning.study.design.arms import Arm, Study
from moe_lightning.study.results import ArmOutline, ArmPlan, Match, StudyOutline, StudyPlan
from moe_lightning.study.running.estimates import Pace, seconds_left
from moe_lightning.study.running.runs import StudyRuns


def relative_paths(value: Any) -> Any:
    """`value` with paths below the working folder made relative, so that results can be shared."""
    if isinstance(value, dict):
        return {relative_paths(key): relative_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [relative_paths(item) for item in value]
    return value.removeprefix(f"{Path.cwd()}{os.sep}") if isinstance(value, str) else value


def match_of(arm: Arm, study: Study) -> Match:
    """A total twin is compared with its MoE, and every other arm with the baseline."""
    if arm.matched_total is not None:
        return Match("total", arm.size.total_parameters / arm.matched_total - 1)
    return Match("active", arm.size.active_parameters / study.baseline.size.active_parameters - 1)


def record_as_trained(arm: Arm, study: Study) -> RunRecord:
    """A study's record of an arm is from before its tuning, and names no origin."""
    record = study.record_of(arm)
    origin = record.origin
    if origin is None and arm.config.init_from is not None:
        origin = Origin("init_from", arm.config.init_from)
    training = record.training
    if arm.config != record.config:
        training = replace(training, windows_per_step=arm.tokens_per_step // arm.arch.context_length)
    return replace(record, config=arm.config, training=training, origin=origin)


def outline_arm(arm: Arm, study: Study) -> ArmOutline:
    record = record_as_trained(arm, study)
    corpus_tokens = arm.text.corpus_tokens
    layers = arm.arch.moe_settings
    return ArmOutline(
        model=arm.describe(),
        **asdict(arm.size),
        vocab_size=arm.arch.vocab_size,
        top_k=max((moe.top_k for moe in layers), default=None),
        planned_experts_per_token=mean(moe.expected_experts for moe in layers) if layers else None,
        match=match_of(arm, study),
        steps=arm.steps,
        tokens=arm.tokens,
        passes=arm.tokens / corpus_tokens if corpus_tokens else None,
        overrides=relative_paths(arm.definition.overrides),
        twin=arm.definition.twin,
        equal_time=study.is_timed(arm),
        seeds=[seed + arm.definition.seed_offset for seed in study.seeds],
        filling_size=None,  # only runs can tell
        tokenizer=describe_tokenizer(record),
        bytes_per_token=arm.text.bytes_per_token,
        filled_share=arm.text.filled_share,
        equal_flops=study.is_matched_in_flops(arm),
        differs=contrasts(record, record_as_trained(study.baseline, study)),
    )


def outline_study(study: Study, trains_its_runs: bool = True) -> StudyOutline:
    return StudyOutline(
        title=study.title,
        baseline=study.baseline.name,
        **asdict(study.protocol),
        search=study.search,
        clock="priced" if trains_its_runs else "none",
        data_sha256=study.data_sha256,
        corpus_tokens=study.corpus_tokens,
        leak=study.leak,
        unit=study.unit,
        budget_seconds=study.budget_seconds,
        scored_anew=study.scored_anew,
        arms={arm.name: outline_arm(arm, study) for arm in study.arms},
    )


def plan_study(runs: StudyRuns, paces: dict[str, Pace], slots: int | None, job: str | None) -> StudyPlan:
    """`slots` is how many runs train at once. Without it, as on a cluster, no time is estimated."""
    outline = outline_study(runs.study)
    arms = {}
    with_own_module = {arm.name for arm in runs.study.arms if arm.config.module_class is not None}
    for name, arm in outline.arms.items():
        seconds = arm.steps * paces[name].step_seconds if slots else None
        arm = replace(arm, filling_size=paces[name].filling_size)
        arms[name] = ArmPlan(
            **vars(arm), estimated_train_seconds=seconds, has_own_module=name in with_own_module
        )
    left = seconds_left(runs, paces)
    return StudyPlan(
        **vars(replace(outline, arms=arms)),
        run_dir=str(runs.root),
        runs_left=len(left),
        estimated_seconds=sum(left) / slots if slots else None,
        job=job,
    )
