"""Reasons to trust a study's verdict less.

To add one, write a function here that yields a `Caveat` wherever it applies, and mark it with
`@before_training` or `@after_training`. The report lists caveats in the order of this file.
"""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from moe_lightning.config.layers import expand, is_set
from moe_lightning.model.architecture import TWIN_TOLERANCE
from moe_lightning.report.caveats import (
    Caveat,
    CaveatChecks,
    causality_unchecked,
    data_leaks,
    fast_paths_bypassed,
)
from moe_lightning.report.wording import join_names
from moe_lightning.runs.checkpoint.format import overfits
from moe_lightning.study.design.search import edge_of
from moe_lightning.study.results import (
    RunGroup,
    RunGroupWithCurves,
    StudyOutline,
    StudyResults,
)
from moe_lightning.study.time_doubts import doubt_about_time

FLOPS_TOLERANCE = 0.05
MANY_ARMS = 4

before_training = CaveatChecks[StudyOutline]()  # these are shown with the plan, and again with the results
after_training = CaveatChecks[StudyResults]()


def caveats_of_results(results: StudyResults) -> list[Caveat]:
    return before_training.caveats_of(results) + after_training.caveats_of(results)


@before_training
def one_seed(study: StudyOutline) -> Iterator[Caveat]:
    if len(study.seeds) == 1:
        flag = ": --seeds=[0,1,2]" if study.trains_its_runs else ""
        yield Caveat(f"One seed gives no verdict. Use at least three{flag}.")


@before_training
def leaked_data(study: StudyOutline) -> Iterator[Caveat]:
    if study.leak:
        yield data_leaks(study.leak)


@before_training
def repeated_data(study: StudyOutline) -> Iterator[Caveat]:
    if study.most_passes > 1:
        yield Caveat(
            f"The data is repeated: up to {study.most_passes:,.1f} passes. "
            "A model with more parameters gains less from repeats, and overfits sooner."
        )


@before_training
def unequal_parameters(study: StudyOutline) -> Iterator[Caveat]:
    for name, arm in study.arms.items():
        if abs(arm.match.off_by) > TWIN_TOLERANCE:
            other = "its MoE" if arm.match.parameters == "total" else study.baseline
            advice = " The verdict at equal FLOPs allows for that." if arm.equal_flops else ""
            yield Caveat(
                f"{name} does not match {other}: "
                f"its {arm.match.parameters} parameters differ by {arm.match.off_by:+.1%}.{advice}",
                decisive=True,
            )


@before_training
def unequal_training(study: StudyOutline) -> Iterator[Caveat]:
    for name in study.arms:
        if not study.have_same_training(name, study.baseline):
            yield Caveat(
                f"{name} trains on {study.amount(name):,.0f} {study.measure} and {study.baseline} on "
                f"{study.amount(study.baseline):,.0f}, so they are not compared at equal {study.measure}.",
                decisive=True,
            )


@before_training
def no_tuning(study: StudyOutline) -> Iterator[Caveat]:
    if not study.trains_its_runs:
        yield Caveat("These runs were trained elsewhere, so nothing shows that they were tuned alike.")
    elif len(study.learning_rates) < 2 and study.search is None:
        yield Caveat(
            "This study tunes nothing. --learning_rates, or search in a study file, tunes every arm alike."
        )


@after_training
def scored_anew(results: StudyResults) -> Iterator[Caveat]:
    if results.scored_anew:
        yield Caveat(
            "Each run had been validated on another part of the held-out text, so their last weights were "
            "scored anew on one. The losses are not those of their summaries, and there are no curves."
        )


@after_training
def diverged_runs(results: StudyResults) -> Iterator[Caveat]:
    groups: dict[str, RunGroup] = dict(results.arms)
    for group in results.baseline_budgets:
        if group.runs != results.arms[results.baseline].runs:
            groups[f"{results.baseline} at another budget ({group.runs[0]})"] = group
    for name, group in groups.items():
        for seed, reason in group.diverged.items():
            yield Caveat(f"{name} diverged with seed {seed}: {reason}.")


@after_training
def overfitting(results: StudyResults) -> Iterator[Caveat]:
    groups: dict[str, RunGroupWithCurves] = dict(results.arms)
    for name, arm in results.arms.items():
        if arm.at_equal_time:
            groups[f"{results.baseline} in {name}'s time"] = arm.at_equal_time
        if arm.at_equal_flops:
            groups[f"{results.baseline} with {name}'s FLOPs"] = arm.at_equal_flops
    for name, group in groups.items():
        if not group.curves:
            continue
        last = fmean(curve.val_loss[-1] for curve in group.curves)
        best = fmean(min(curve.val_loss) for curve in group.curves)
        if overfits(last, best):
            yield Caveat(
                f"{name} overfits or is unstable: its loss rose from {best:.4f} to {last:.4f}.", decisive=True
            )


@after_training
def unchecked_causality(results: StudyResults) -> Iterator[Caveat]:
    for name, arm in results.arms.items():
        if arm.causality_unchecked:
            yield causality_unchecked(name)


@after_training
def uncounted_work(results: StudyResults) -> Iterator[Caveat]:
    for name, arm in results.arms.items():
        for sentence in arm.uncounted:
            yield Caveat(f"The size of {name} is not fully counted: {sentence.rstrip('.')}.", decisive=True)


@after_training
def dead_experts(results: StudyResults) -> Iterator[Caveat]:
    for name, arm in results.arms.items():
        if arm.dead_experts:
            yield Caveat(f"{name} has dead experts: {arm.dead_experts:.3g} a run, over all its layers.")


@after_training
def many_comparisons(results: StudyResults) -> Iterator[Caveat]:
    if len(results.arms) > MANY_ARMS and len(results.seeds) > 1:
        yield Caveat(
            f"Each interval holds for its own arm. Among {len(results.arms) - 1} comparisons, "
            "the chance that one of them misleads is well above 5%."
        )


@after_training
def diverged_trials(results: StudyResults) -> Iterator[Caveat]:
    for name, arm in results.arms.items():
        failed = [trial for trial in arm.tuning if trial.val_loss is None]
        if failed and results.search:
            yield Caveat(f"{name} diverged while tuning, in {join_names(each.trial for each in failed)}.")
        elif failed:
            rates = join_names(f"{trial.learning_rate:g}" for trial in failed)
            yield Caveat(f"{name} diverged while tuning, at a rate of {rates}.")


@after_training
def best_trial_at_an_edge(results: StudyResults) -> Iterator[Caveat]:
    search = results.search
    arms_at: dict[tuple[str, str, float], list[str]] = defaultdict(list)
    for name, arm in results.arms.items():
        best = next((trial.settings for trial in arm.tuning if trial.trial == arm.best_trial), {})
        for key, value in best.items():
            tried = [trial.settings[key] for trial in arm.tuning if key in trial.settings]
            edge = edge_of(value, search.settings[key] if search else None, tried)
            if edge:
                arms_at[key if search else "rate", edge, value].append(name)
    for (key, end, value), names in arms_at.items():
        where = f"at the search's {end} end" if search else f"the grid's {end}"
        yield Caveat(
            f"The best {key} of {join_names(names)} is {where}, {value:g}, and a better one may lie beyond. "
            f"Extend the {'search' if search else 'grid'}.",
            decisive=True,
        )


@after_training
def unequal_times(results: StudyResults) -> Iterator[Caveat]:
    for name in results.arms:
        if doubt := doubt_about_time(results, name):
            yield Caveat(doubt)


@after_training
def unequal_flops(results: StudyResults) -> Iterator[Caveat]:
    """The baseline's steps follow from the planned sizes, and are a whole number."""
    baseline = results.arms[results.baseline]
    for name, arm in results.arms.items():
        matched = arm.at_equal_flops
        if matched and matched.trained_tokens and arm.trained_tokens:
            theirs = matched.trained_tokens * baseline.flops_per_token
            ratio = theirs / (arm.trained_tokens * arm.flops_per_token)
            if abs(ratio - 1) > FLOPS_TOLERANCE:
                text = f"The FLOPs are not equal: {results.baseline} took {ratio:.2f} times {name}'s."
                yield Caveat(text, decisive=True)


@after_training
def mixed_machines(results: StudyResults) -> Iterator[Caveat]:
    timed_on = [arm.price.machine for arm in results.arms.values() if arm.price]
    machines = {(each.cpu, each.threads, each.torch) for each in (*results.machines, *timed_on)}
    is_mixed = len(machines) > 1 or len(results.devices) > 1 or len(results.kernels) > 1
    if results.equal_time and is_mixed:
        yield Caveat(
            "The runs differ in hardware, threads, kernels or versions. "
            "The prices hold where they were timed."
        )


@after_training
def mixed_precisions(results: StudyResults) -> Iterator[Caveat]:
    """Each job on a cluster takes the fastest precision of its node, unless the config names one."""
    unasked = {
        precision
        for arm in results.arms.values()
        if not is_set(expand(arm.overrides), "trainer.precision")
        for precision in arm.precisions
    }
    if len(unasked) > 1:
        yield Caveat(f"The runs differ in precision: {join_names(sorted(unasked))}.", decisive=True)


@after_training
def not_timed_in_turns(results: StudyResults) -> Iterator[Caveat]:
    if any(arm.price and not arm.price.machine.in_turns for arm in results.arms.values()):
        yield Caveat(
            "The arms were timed one after another, so any drift in the machine's speed is in their prices.",
            decisive=True,
        )


@after_training
def priced_with_varying_experts(results: StudyResults) -> Iterator[Caveat]:
    names = [name for name, arm in results.arms.items() if arm.price and arm.varies_experts]
    if names:
        yield Caveat(
            f"The steps of {join_names(names)} were priced at the end of training. Earlier, tokens may "
            "have taken more experts, or fewer.",
            decisive=True,
        )


@after_training
def bypassed_fast_paths(results: StudyResults) -> Iterator[Caveat]:
    for name, arm in results.arms.items():
        has_verdict_on_time = arm.equal_time or name == results.baseline
        if results.equal_time and has_verdict_on_time and arm.bypassed_fast_paths:
            yield fast_paths_bypassed(name, arm.bypassed_fast_paths)


@after_training
def no_compiled_kernels(results: StudyResults) -> Iterator[Caveat]:
    if results.equal_time and results.kernels == ["torch"]:
        yield Caveat("The compiled CPU kernels were not in use. With them the verdict on time may differ.")


@after_training
def other_versions(results: StudyResults) -> Iterator[Caveat]:
    versions = sorted({machine.moe_lightning for machine in results.machines})
    if len(versions) > 1:
        yield Caveat(
            f"The runs were trained by several versions of moe-lightning: {join_names(versions)}.",
            decisive=True,
        )
    elif versions and versions != [results.moe_lightning]:
        yield Caveat(
            f"The runs were trained by moe-lightning {versions[0]}, and this is {results.moe_lightning}."
        )


@after_training
def unrecorded_inputs(results: StudyResults) -> Iterator[Caveat]:
    if results.inputs and not results.inputs_recorded:
        yield Caveat(
            f"This study began without a record of {join_names(results.inputs)}. If there was a change "
            "before this version first opened it, start anew in another --run_dir.",
            decisive=True,
        )
