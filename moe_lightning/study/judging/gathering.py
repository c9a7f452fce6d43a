"""From a study's finished runs to its results."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from statistics import fmean

from moe_lightning.launch.planned import PlannedRun, bypasses_of, summaries_of
from moe_lightning.launch.provenance import our_version
from moe_lightning.report.plain_data import from_plain
from moe_lightning.runs.comparing import SUMMARY_KEYS, Unit, loss_in
from moe_lightning.study.caveats import caveats_of_results
from moe_lightning.study.design.arms import Arm, Study, measured_size
from moe_lightning.study.judging.against_budgets import allowing_for_price, baseline_needs
from moe_lightning.study.judging.outline import outline_study, relative_paths
from moe_lightning.study.judging.statistics import difference_between
from moe_lightning.study.results import (
    AgainstTwin,
    ArmOutline,
    ArmResults,
    AtEqualTime,
    Curve,
    Difference,
    Machine,
    RunGroup,
    RunGroupWithCurves,
    ShownRun,
    StepPrice,
    StudyResults,
    TrialResult,
)
from moe_lightning.study.running.manifest import Manifest
from moe_lightning.study.running.runs import StudyRuns, filling_size


def gather(runs: StudyRuns, command: str, manifest: Manifest | None = None) -> StudyResults:
    study = runs.study
    measured = as_measured(runs)
    outline = outline_study(measured, runs.trains_its_runs)
    arms = {arm.name: describe_arm(runs, arm, outline.arms[arm.name]) for arm in study.arms}

    baseline = arms[study.baseline.name]
    budgets = baseline_budgets(runs, arms)
    for name, arm in arms.items():
        if arm is not baseline:
            arm = replace(arm, baseline_needs=baseline_needs(outline, name, arms, budgets))
            arms[name] = allowing_for_price(arm, baseline, budgets)

    machines = machines_of(runs.known())
    if manifest:
        machines = list(dict.fromkeys([*manifest.machines, *machines]))
    results = StudyResults(
        **vars(replace(outline, arms=arms)),
        baseline_budgets=budgets,
        command=command,
        machines=machines,
        moe_lightning=our_version(),
        inputs=sorted({what for arm in measured.arms for what in arm.inputs}),
        inputs_recorded=manifest is None or manifest.inputs_recorded,
        caveats=[],
        decisive_caveats=[],
        baseline_config=relative_paths(measured.baseline.config.to_dict()),
    )
    caveats = caveats_of_results(results)
    return replace(
        results,
        caveats=[caveat.text for caveat in caveats],
        decisive_caveats=[caveat.text for caveat in caveats if caveat.decisive],
    )


def machines_of(runs: Iterable[PlannedRun]) -> list[Machine]:
    listed = from_plain(list[Machine], [machine for run in runs for machine in run.machines])
    return list(dict.fromkeys(listed))


def mean_of(runs: Sequence[PlannedRun], key: str) -> float | None:
    """None unless every run has the figure, since a mean over the others would hide a run that diverged."""
    values = [summary[key] for summary in summaries_of(runs) if summary.get(key) is not None]
    return fmean(values) if values and len(values) == len(runs) else None


def as_measured(runs: StudyRuns) -> Study:
    """Each arm as it was tuned, with the size of the model that its runs really trained."""
    arms = {}
    for arm in runs.study.arms:
        tuned = runs.tuned(arm) or arm
        finished = [run for run in runs.reported_runs(arm) if run.has_finished]
        arms[arm.name] = replace(tuned, size=measured_size(finished) or tuned.size)
    for name, arm in arms.items():
        moe = next((each for each in runs.study.arms if is_total_twin(arm, each)), None)
        if moe is not None:
            arms[name] = replace(arm, matched_total=arms[moe.name].size.total_parameters)
    return replace(runs.study, arms=list(arms.values()), baseline=arms[runs.study.baseline.name])


def is_total_twin(twin: Arm, arm: Arm) -> bool:
    """By the sizes that were planned."""
    return arm.arch.moe is not None and twin.matched_total == arm.size.total_parameters


def price_of(runs: StudyRuns, arm: Arm) -> StepPrice | None:
    price = runs.price(arm.name)
    return from_plain(StepPrice, price._asdict()) if price else None


def describe_group(seeds: Sequence[PlannedRun], price: StepPrice | None, unit: Unit) -> RunGroupWithCurves:
    """All seconds are steps times `price`, since whatever else a machine did is in a run's own."""
    curves = []
    for summary in summaries_of(seeds):
        history = summary["history"]
        # Every validation scores the same tokens, so one factor turns them all into the unit.
        factor = summary[SUMMARY_KEYS[unit]] / summary["val_loss"] if summary["val_loss"] else 1
        curves.append(
            Curve(
                tokens=[point["tokens"] for point in history],
                val_loss=[factor * point["val_loss"] for point in history],
                train_seconds=[point["step"] * price.seconds for point in history] if price else None,
            )
        )
    steps = mean_of(seeds, "steps")
    return RunGroupWithCurves(
        runs=[relative_paths(str(run.path)) for run in seeds],
        val_losses=[loss_in(unit, run.summary) for run in seeds],
        diverged={str(run.seed): reason for run in seeds if (reason := run.divergence)},
        val_loss=mean_of(seeds, SUMMARY_KEYS[unit]),
        val_bits_per_byte=mean_of(seeds, "val_bits_per_byte"),
        trained_tokens=mean_of(seeds, "tokens"),
        train_seconds=steps * price.seconds if steps and price else None,
        curves=curves,
    )


def describe_arm(runs: StudyRuns, arm: Arm, outline: ArmOutline) -> ArmResults:
    seeds = runs.reported_runs(arm)
    summaries = summaries_of(seeds)
    tuned = runs.tuned(arm) or arm
    best = runs.best_trial(arm)
    price = price_of(runs, arm)
    group = describe_group(seeds, price, runs.study.unit)
    tokens_per_second = None
    if group.trained_tokens and group.train_seconds:
        tokens_per_second = group.trained_tokens / group.train_seconds
    baseline = runs.study.baseline
    difference = Difference(0.0, (0.0, 0.0), "baseline")
    if arm is not baseline:
        difference = compare_with(runs, arm, baseline, runs.reported_runs(baseline))

    return ArmResults(
        **vars(replace(outline, seeds=[run.seed for run in seeds], filling_size=filling_size(seeds))),
        **vars(group),
        tuning=describe_trials(runs, arm),
        best_trial=best.name if best else None,
        learning_rate=tuned.rate,
        price=price,
        tokens_per_second=tokens_per_second,
        flops_per_second=mean_of(seeds, "flops_per_second"),
        utilization=mean_of(seeds, "utilization"),
        peak_memory_bytes=mean_of(seeds, "peak_memory_bytes"),
        max_violation=mean_of(seeds, "max_violation"),
        dead_experts=mean_of(seeds, "dead_experts"),
        experts_per_token=mean_of(seeds, "experts_per_token"),
        causality_unchecked=any(summary["causality_unchecked"] for summary in summaries),
        devices=names_in(seeds, "device"),
        kernels=names_in(seeds, "kernels"),
        backends=names_in(seeds, "backend"),
        precisions=names_in(seeds, "precision"),
        uncounted=sorted({what for summary in summaries for what in summary.get("uncounted", [])}),
        bypassed_fast_paths=bypasses_of(seeds),
        shown=shown_run(tuned, seeds),
        difference=difference,
        at_equal_time=at_equal_cost(runs, arm, runs.equal_time) if outline.equal_time else None,
        at_equal_flops=at_equal_cost(runs, arm, runs.equal_flops) if outline.equal_flops else None,
        against_total_twin=against_total_twin(runs, arm),
        baseline_needs=None,  # that takes the results of all arms
    )


def names_in(runs: Sequence[PlannedRun], key: str) -> list[str]:
    return sorted({summary[key] for summary in summaries_of(runs) if summary.get(key)})


def describe_trials(runs: StudyRuns, arm: Arm) -> list[TrialResult]:
    results = []
    for trial in arm.trials:
        loss = runs.trial_loss(arm, trial)
        results.append(
            TrialResult(trial.name, trial.settings, trial.arm.rate, loss if math.isfinite(loss) else None)
        )
    return results


def shown_run(arm: Arm, seeds: Sequence[PlannedRun]) -> ShownRun:
    run = next((run for run in seeds if run.has_finished), seeds[0])
    summary = run.summary or {}
    return ShownRun(run.seed, list(arm.arch.moe_layers), summary.get("expert_usage"), summary.get("sample"))


def compare_with(runs: StudyRuns, arm: Arm, other: Arm, their_runs: Sequence[PlannedRun]) -> Difference:
    our_runs = runs.reported_runs(arm)
    our_seeds = [run.seed - arm.definition.seed_offset for run in our_runs]
    their_seeds = [run.seed - other.definition.seed_offset for run in their_runs]
    our_losses = [runs.loss(run) for run in our_runs]
    their_losses = [runs.loss(run) for run in their_runs]
    return difference_between(our_losses, their_losses, paired=our_seeds == their_seeds)


def at_equal_cost(
    runs: StudyRuns, arm: Arm, matching: Callable[[Arm, int], PlannedRun | None]
) -> AtEqualTime | None:
    """`matching` gives the baseline's run that costs what the arm's does."""
    study = runs.study
    matched = [run for seed in study.seeds if (run := matching(arm, seed))]
    if not matched:  # a run diverged
        return None
    return AtEqualTime(
        **vars(describe_group(matched, price_of(runs, study.baseline), study.unit)),
        steps=mean_of(matched, "steps"),
        difference=compare_with(runs, arm, study.baseline, matched),
    )


def against_total_twin(runs: StudyRuns, arm: Arm) -> AgainstTwin | None:
    study = runs.study
    if arm is study.baseline:
        return None
    for twin in study.arms:
        if is_total_twin(twin, arm) and twin is not study.baseline:
            return AgainstTwin(twin.name, compare_with(runs, arm, twin, runs.reported_runs(twin)))
    return None


def baseline_budgets(runs: StudyRuns, arms: dict[str, ArmResults]) -> list[RunGroup]:
    study = runs.study
    groups: list[RunGroup] = [arms[study.baseline.name]]
    groups += [arm.at_equal_time for arm in arms.values() if arm.at_equal_time]
    groups += [arm.at_equal_flops for arm in arms.values() if arm.at_equal_flops]
    for multiple in study.protocol.budgets:
        seeds = [run for seed in study.seeds if (run := runs.budget(multiple, seed))]
        groups.append(describe_group(seeds, price_of(runs, study.baseline), study.unit))
    distinct = {tuple(group.runs): without_details(group) for group in groups}
    return sorted(distinct.values(), key=lambda group: group.trained_tokens or 0)


def without_details(group: RunGroup) -> RunGroup:
    return RunGroup(**{each.name: getattr(group, each.name) for each in fields(RunGroup)})
