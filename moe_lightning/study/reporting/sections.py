"""A study's plan and results as sections of a report."""

from collections.abc import Iterator, Sequence

from moe_lightning.report.caveats import caveat_sections
from moe_lightning.report.numbers import format_count, format_duration, format_interval, format_optional
from moe_lightning.report.sections import Picture, Row, Section, make_table
from moe_lightning.report.wording import counted, join_names
from moe_lightning.study.caveats import before_training
from moe_lightning.study.reporting.comparisons import deciding_interval
from moe_lightning.study.reporting.tuning import learning_rates, search_trials
from moe_lightning.study.results import (
    Difference,
    StudyOutline,
    StudyPlan,
    StudyResults,
)
from moe_lightning.study.time_doubts import idle_card

MEBIBYTE = 2**20


def plan_sections(plan: StudyPlan) -> list[Section]:
    has_other_steps = len({arm.steps for arm in plan.arms.values()}) > 1
    rows = []
    for name, arm in plan.arms.items():
        seconds = format_optional(arm.estimated_train_seconds, "{:,.0f}")
        steps = f"{arm.steps:,}" if has_other_steps else None
        rows.append({"arm": name, **size_cells(plan, name), "steps": steps, "seconds": seconds})
    section = Section("Plan", table=make_table(rows, ["tokenizer", "model"]), points=list(plan_points(plan)))
    return [section, *caveat_sections([caveat.text for caveat in before_training.caveats_of(plan)])]


def plan_points(plan: StudyPlan) -> Iterator[str]:
    for name, arm in plan.arms.items():
        if arm.has_own_module:
            yield f"{name}'s size is before your module changes the model. The report counts what trained"
        elif name != plan.baseline and not plan.arms[plan.baseline].has_own_module:
            other = "its MoE" if arm.match.parameters == "total" else plan.baseline
            yield f"{name} is {arm.match.off_by:+.1%} in {arm.match.parameters} parameters from {other}"
    for name, arm in plan.arms.items():
        if arm.varies_experts:
            yield f"{name}'s size is at its target number of experts. The report gives the measured size"
    yield f"Seeds {plan.seeds}; the baseline is {plan.baseline}"
    if plan.learning_rates:
        yield f"Rates {plan.learning_rates}, chosen on seeds {plan.tuning_seeds}"
    if plan.search:
        settings = join_names(plan.search.settings)
        yield f"Each arm gets {len(plan.search.trials)} trials of {settings}, on seeds {plan.tuning_seeds}"

    baseline = plan.arms[plan.baseline]
    passes = f"{baseline.passes:,.2f} passes over the data" if baseline.passes else "streamed"
    whose = (
        "" if all(arm.tokens == baseline.tokens for arm in plan.arms.values()) else f"For {plan.baseline}, "
    )
    yield f"{whose}{baseline.tokens:,} tokens in {baseline.steps:,} steps; {passes}"
    if plan.budget_seconds:
        yield f"Those steps were worked out from a budget of {format_duration(plan.budget_seconds)}"
    if plan.measure == "bytes":
        yield f"The tokenizers differ, so losses are in {plan.unit}, and training is counted in bytes"
    if at_flops := [name for name, arm in plan.arms.items() if arm.equal_flops]:
        yield f"For each seed, {plan.baseline} trains again for the FLOPs of {join_names(at_flops)}"
    to_be_timed = [name for name, arm in plan.arms.items() if arm.equal_time]
    idle = [name for name in to_be_timed if plan.launch_bound(name)]
    if idle:
        yield f"Expect no verdict on time for {join_names(idle)}. {idle_card(plan, idle)}"
    timed = [name for name in to_be_timed if name not in idle]
    if timed:
        yield f"For each seed, {plan.baseline} trains again for the time of {join_names(timed)}"
    if plan.job:
        yield f"Each job asks for {plan.job}"
    seconds = plan.estimated_seconds
    how_long = "as jobs" if seconds is None else f"about {format_duration(seconds)}"
    yield f"{plan.runs_left} runs to go, {how_long}, in {plan.run_dir}"


def size_cells(study: StudyOutline, name: str, experts_per_token: float | None = None) -> Row:
    arm = study.arms[name]
    return {
        "tokenizer": arm.tokenizer if study.measure == "bytes" else None,
        "model": arm.model,
        "experts/token": format_optional(experts_per_token, "{:.2f}"),
        "total": f"{arm.total_parameters:,}",
        "active": f"{arm.active_parameters:,}",
        "FLOPs/token": format_count(arm.flops_per_token),
    }


def detail_sections(results: StudyResults, search_plots: Sequence[Picture] = ()) -> list[Section]:
    """The figures behind the verdict."""
    sections = [at_equal_training(results)]
    if any(arm.at_equal_flops for arm in results.arms.values()):
        sections.append(at_equal_flops(results))
    if any(arm.at_equal_time for arm in results.arms.values()):
        sections.append(at_equal_time(results))
    if any(arm.price for arm in results.arms.values()):
        sections.append(step_prices(results))
    if results.trains_its_runs:
        sections.append(baseline_needs(results))
    sections += [parameters(results), training(results)]
    if any(arm.backends for arm in results.arms.values()):
        sections.append(device_use(results))
    if results.learning_rates:
        sections.append(learning_rates(results))
    if results.search:
        sections.append(search_trials(results, results.search, search_plots))
    return sections + caveat_sections(results.caveats)


def difference_cells(difference: Difference) -> Row:
    cells: dict[str, str | None] = {"difference": None, "95% interval": None, "verdict": difference.verdict}
    if difference.verdict != "baseline":
        cells["difference"] = format_optional(difference.mean, "{:+.4f}")
        if interval := deciding_interval(difference):
            cells["95% interval"] = format_interval(interval, "+.4f")
    return cells


def at_equal_training(results: StudyResults) -> Section:
    is_equal = all(results.have_same_training(name, results.baseline) for name in results.arms)
    in_bytes = results.measure == "bytes"
    rows = [
        {
            "arm": name,
            "loss": format_optional(arm.val_loss, "{:.4f}"),
            "bits/byte": None if in_bytes else format_optional(arm.val_bits_per_byte, "{:.4f}"),
            results.measure: None if is_equal else format_count(results.amount(name)),
            **difference_cells(arm.difference),
        }
        for name, arm in results.arms.items()
    ]
    heading = "At the end of each arm's run"
    if is_equal:
        heading = f"At equal {results.measure} ({format_count(results.amount(results.baseline))})"
    note = f"Mean validation loss in {results.unit}, and its difference from that of {results.baseline}."
    return Section(heading, table=make_table(rows, ["verdict"]), note=note)


def at_equal_flops(results: StudyResults) -> Section:
    rows = [
        {
            "arm": name,
            "FLOPs": f"{arm.tokens * arm.flops_per_token:.3g}",
            "baseline steps": format_optional(arm.at_equal_flops.steps, "{:,.0f}"),
            "baseline loss": format_optional(arm.at_equal_flops.val_loss, "{:.4f}"),
            **difference_cells(arm.at_equal_flops.difference),
        }
        for name, arm in results.arms.items()
        if arm.at_equal_flops
    ]
    note = f"{results.baseline} was trained again, with a whole schedule of as many FLOPs as each arm's."
    return Section("At equal FLOPs", table=make_table(rows, ["verdict"]), note=note)


def at_equal_time(results: StudyResults) -> Section:
    rows = [
        {
            "arm": name,
            "seconds": format_optional(arm.train_seconds, "{:.1f}"),
            "baseline seconds": format_optional(arm.at_equal_time.train_seconds, "{:.1f}"),
            "baseline steps": format_optional(arm.at_equal_time.steps, "{:,.0f}"),
            "baseline loss": format_optional(arm.at_equal_time.val_loss, "{:.4f}"),
            **difference_cells(arm.at_equal_time.difference),
        }
        for name, arm in results.arms.items()
        if arm.at_equal_time
    ]
    note = f"{results.baseline} was trained again, with a whole schedule that fits into each arm's time."
    if any(
        arm.at_equal_time and arm.at_equal_time.difference.interval_with_price
        for arm in results.arms.values()
    ):
        note += " The interval allows for the seeds, and for the error in timing a step."
    return Section("At equal wall time", table=make_table(rows, ["verdict"]), note=note)


def step_prices(results: StudyResults) -> Section:
    rows = [
        {
            "arm": name,
            "milliseconds": f"{1000 * arm.price.seconds:,.1f}",
            "ratio": f"{arm.price.ratio:.3f}",
            "95% interval": None if name == results.baseline else format_interval(arm.price.interval, ".3f"),
            "rounds": str(arm.price.rounds),
            "threads": str(arm.price.machine.threads),
        }
        for name, arm in results.arms.items()
        if arm.price
    ]
    note = (
        "The time of one training step, at the end of a run. "
        f"The ratio is to {results.baseline}'s, and the interval is that of the ratio. "
        "All seconds in this report are steps times these prices."
    )
    return Section("The price of a step", table=make_table(rows), note=note)


def baseline_needs(results: StudyResults) -> Section:
    rows = [
        {
            "arm": name,
            results.measure: f"{arm.baseline_needs.tokens:.2f}×",
            "FLOPs": f"{arm.baseline_needs.flops:.2f}×",
            "seconds": format_optional(arm.baseline_needs.seconds, "{:.2f}×"),
        }
        for name, arm in results.challengers.items()
        if arm.baseline_needs
    ]
    notes = []
    if rows:
        notes.append("As multiples of the arm's own, interpolated between complete runs.")
    outside = [name for name, arm in results.challengers.items() if arm.baseline_needs is None]
    if outside:
        notes.append(
            f"Not known for {join_names(outside)}, because that takes one run of {results.baseline} with a "
            "higher loss and one with a lower. --budgets=[0.5,2] adds shorter and longer ones."
        )
    heading = f"What {results.baseline} needs to reach an arm's loss"
    return Section(heading, table=make_table(rows), note=" ".join(notes))


def parameters(results: StudyResults) -> Section:
    rows = []
    note = ""
    for name, arm in results.arms.items():
        experts_per_token = None
        if arm.varies_experts:
            experts_per_token = arm.experts_per_token
            note = "Active parameters and FLOPs follow the experts per token on the validation set."
        rows.append({"arm": name, **size_cells(results, name, experts_per_token)})
    return Section("Parameters", table=make_table(rows, ["tokenizer", "model"]), note=note)


def training(results: StudyResults) -> Section:
    rows = [
        {
            "arm": name,
            "rate": f"{arm.learning_rate:g}",
            "tokens/s": format_optional(arm.tokens_per_second, "{:,.0f}"),
            "peak MiB": f"{arm.peak_memory_bytes / MEBIBYTE:,.0f}" if arm.peak_memory_bytes else None,
            "max violation": format_optional(arm.max_violation, "{:.2f}"),
            "dead experts": format_optional(arm.dead_experts, "{:.3g}"),
        }
        for name, arm in results.arms.items()
    ]
    return Section("Training", table=make_table(rows), note="Means over the seeds.")


def device_use(results: StudyResults) -> Section:
    rows = [
        {
            "arm": name,
            "back end": ", ".join(arm.backends),
            "precision": ", ".join(arm.precisions),
            "GFLOP/s": f"{arm.flops_per_second / 1e9:,.1f}" if arm.flops_per_second else None,
            "utilisation": format_optional(arm.utilization, "{:.1%}"),
        }
        for name, arm in results.arms.items()
    ]
    note = ""
    if any(arm.utilization for arm in results.arms.values()):
        note = (
            "Utilisation is the FLOP/s as a share of the rate at which that device multiplies matrices. "
            "Both are means over the runs as they trained, so other work on the machine lowers them."
        )
    return Section("Use of the device", table=make_table(rows, ["back end", "precision"]), note=note)


def reproduction_section(results: StudyResults) -> Section:
    kernels = [f"{name} kernels" for name in results.kernels]
    hardware = ", ".join([*results.devices, *kernels])
    points = [f"Seeds {results.seeds} on {hardware}"]
    if not results.trains_its_runs:  # each arm has its own seeds, and its name may not tell its runs
        points = [
            f"{name} is {join_names(arm.runs)}, with seeds {arm.seeds}" for name, arm in results.arms.items()
        ]
        points.append(f"Trained on {hardware}")
    for machine in results.machines:
        points.append(
            f"{machine.cpu}, {counted(machine.threads, 'thread')} a run; {machine.system}, "
            f"Python {machine.python}, torch {machine.torch}, Lightning {machine.lightning}, "
            f"moe-lightning {machine.moe_lightning}"
        )
    points.append(f"Data SHA-256: {results.data_sha256 or 'none, because the data was streamed'}")
    if results.inputs:
        points.append(f"study.json has digests of {join_names(results.inputs)}")
    return Section("To repeat it", code=results.command, points=points)
