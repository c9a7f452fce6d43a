"""The plan and the verdict as plain sentences and tables, for the terminal, Markdown and HTML alike."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from moe_lightning.launch.runner import format_duration
from moe_lightning.study.caveats import (
    join_names,
    plan_caveats,
    same_tokens,
    unequal_times,
    used_by_runs,
    varies,
)
from moe_lightning.study.statistics import MAX_SEEDS

EMPTY_CELL = "–"
SEARCH_PLOT = "search.png"

Column = Callable[[dict[str, Any]], str]  # from an arm's results to its cell


@dataclass
class Section:
    heading: str
    table: list[list[str]] = field(default_factory=list)  # the first row is its header
    points: list[str] = field(default_factory=list)
    note: str = ""
    code: str = ""
    picture: str = ""  # the name of a file beside the report


def cell(value: float | None, pattern: str, unit: float = 1) -> str:
    return EMPTY_CELL if value is None else pattern.format(value / unit)


def abbreviated(value: float) -> str:
    unit, letter = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= pair[0]), (1, ""))
    return f"{value / unit:.4g}{letter}"


def table(arms: dict[str, Any], columns: dict[str, Column]) -> list[list[str]]:
    """A row for each arm, without the columns that none of them fills."""
    filled = {head: [read(arm) for arm in arms.values()] for head, read in columns.items()}
    filled = {head: cells for head, cells in filled.items() if set(cells) != {EMPTY_CELL}}
    return [["arm", *filled], *map(list, zip(arms, *filled.values(), strict=True))]


def interval(difference: dict[str, Any]) -> str:
    if difference["interval"] is None or difference["verdict"] == "baseline":
        return EMPTY_CELL
    return "{:+.4f} to {:+.4f}".format(*difference["interval"])


def sentence(
    name: str, other: str, condition: str, difference: dict[str, Any] | None, doubt: str | None = None
) -> str:
    """`doubt` is a fault that more seeds would not mend."""
    if difference is None or difference["verdict"] == "diverged":
        return f"{name} against {other} {condition}: no verdict, because a run diverged."
    verdict, mean = difference["verdict"], difference["mean"]
    if verdict == "one seed":
        return f"{name} against {other} {condition}: {mean:+.4f}, but one seed gives no verdict."
    pairing = "" if difference.get("paired", True) else ", unpaired"
    figures = f"{mean:+.4f} (95% interval {interval(difference)}{pairing})"
    if verdict != "cannot tell":
        said = f"{name} {'wins against' if verdict == 'wins' else 'loses to'} {other} {condition}: {figures}."
        return f"{said} {doubt}" if doubt else said
    seeds = difference["seeds_to_settle"]
    outlook = (
        f"About {seeds} seeds would settle it." if seeds else f"Even {MAX_SEEDS:,} seeds would not settle it."
    )
    return f"Cannot tell {name} from {other} {condition}: {figures}. {doubt or outlook}"


def price_sentence(arm: dict[str, Any], baseline: str) -> str:
    price, difference = arm["price"], arm["at_equal_time"]["difference"]
    said = "Its step costs {:.3f} times {}'s ({:.3f} to {:.3f})".format(
        price["ratio"], baseline, *price["interval"]
    )
    if difference.get("price_moves_by") is None:
        return f"{said}."
    holds = ", so the verdict holds" * (difference["verdict"] != "cannot tell")
    return f"{said}; that range moves the difference by at most {difference['price_moves_by']:.4f}{holds}."


def challengers(results: dict[str, Any]) -> dict[str, Any]:
    """All arms but the baseline."""
    return {name: arm for name, arm in results["arms"].items() if name != results["baseline"]}


def sentences(results: dict[str, Any], name: str) -> Iterator[str]:
    arms, baseline = results["arms"], results["baseline"]
    arm = arms[name]

    def on_tokens(other: str, difference: dict[str, Any]) -> str:
        condition = "at equal tokens" if same_tokens(arm, arms[other]) else "on unequal tokens"
        return sentence(name, other, condition, difference)

    yield on_tokens(baseline, arm["difference"])
    if arm["equal_time"]:
        matched, doubt = arm["at_equal_time"] or {}, unequal_times(results, name)
        said = sentence(name, baseline, "at equal time", matched.get("difference"), doubt)
        yield (
            f"{said} {price_sentence(arm, baseline)}" if matched and arm.get("price") and not doubt else said
        )
    if twin := arm.get("against_total_twin"):
        yield on_tokens(twin["arm"], twin["difference"])


def verdict(results: dict[str, Any]) -> Section:
    decisive, seeds = results.get("decisive_caveats", []), len(results["seeds"])
    paired = all(arm["difference"].get("paired", True) for arm in results["arms"].values())
    return Section(
        "Verdict",
        points=[
            *(line for name in challengers(results) for line in sentences(results, name)),
            *(f"Caveat: {caveat}" for caveat in decisive),
        ],
        note="Validation loss minus that of the other arm, in nats per token"
        + f", paired over {seeds} seed{'s' * (seeds > 1)}" * paired
        + ". Below zero is better."
        + " Read it with the caveats." * (len(results["caveats"]) > len(decisive)),
    )


def difference_columns(read: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Column]:
    return {
        "difference": lambda arm: cell(
            None if read(arm)["verdict"] == "baseline" else read(arm)["mean"], "{:+.4f}"
        ),
        "95% interval": lambda arm: interval(read(arm)),
        "verdict": lambda arm: read(arm)["verdict"],
    }


def losses(results: dict[str, Any]) -> Iterator[Section]:
    arms, baseline = results["arms"], results["baseline"]
    columns: dict[str, Column] = {
        "loss": lambda arm: cell(arm["val_loss"], "{:.4f}"),
        "bits/byte": lambda arm: cell(arm["val_bits_per_byte"], "{:.4f}"),
    }
    heading = "At the end of each arm's run"
    if same_tokens(*arms.values()):
        heading = f"At equal tokens ({abbreviated(arms[baseline]['tokens'])})"
    yield Section(heading, table(arms, columns | difference_columns(lambda arm: arm["difference"])))
    if timed := {name: arm for name, arm in arms.items() if arm["at_equal_time"]}:
        columns = {
            "seconds": lambda arm: cell(arm["train_seconds"], "{:.1f}"),
            "baseline seconds": lambda arm: cell(arm["at_equal_time"]["train_seconds"], "{:.1f}"),
            "baseline steps": lambda arm: cell(arm["at_equal_time"].get("steps"), "{:,.0f}"),
            "baseline loss": lambda arm: cell(arm["at_equal_time"]["val_loss"], "{:.4f}"),
        }
        yield Section(
            "At equal wall time",
            table(timed, columns | difference_columns(lambda arm: arm["at_equal_time"]["difference"])),
            note=f"{baseline} was trained again, with a whole schedule that fits into each arm's time.",
        )


def prices(results: dict[str, Any]) -> Iterator[Section]:
    if priced := {name: arm["price"] for name, arm in results["arms"].items() if arm.get("price")}:
        columns: dict[str, Column] = {
            "ms": lambda price: f"{1000 * price['seconds']:,.1f}",
            "ratio": lambda price: f"{price['ratio']:.3f}",
            "95% interval": lambda price: (
                EMPTY_CELL
                if price is priced[results["baseline"]]
                else "{:.3f} to {:.3f}".format(*price["interval"])
            ),
            "rounds": lambda price: str(price["rounds"]),
            "threads": lambda price: str(price["machine"]["threads"]),
        }
        note = "Timed from the ends of their runs. All seconds in this report are steps times these prices."
        yield Section("The price of a step", table(priced, columns), note=note)


def short_names(keys: Iterable[str]) -> dict[str, str]:
    """The last part of each setting's name, where that tells them apart."""
    ends = {key: key.rpartition(".")[2] for key in keys}
    return {key: end if list(ends.values()).count(end) == 1 else key for key, end in ends.items()}


def show(value: Any) -> str:
    return (
        f"{value:g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    )


def tuning(results: dict[str, Any]) -> Iterator[Section]:
    arms, search = results["arms"], results.get("search")
    note = f"Validation loss with seeds {results['tuning_seeds']}, which are not among those reported."

    def loss(arm: dict[str, Any], trial: dict[str, Any]) -> str:
        best = " (best)" * ("trial" in trial and trial["trial"] == arm["best_trial"])
        return "diverged" if trial["val_loss"] is None else f"{trial['val_loss']:.4f}{best}"

    if results["learning_rates"]:
        rows = [[name, *(loss(arm, each) for each in arm["tuning"])] for name, arm in arms.items()]
        yield Section(
            "Learning rates",
            [["arm", *(f"{rate:g}" for rate in results["learning_rates"])], *rows],
            note=note,
        )
    elif search:
        names, rows = short_names(search["settings"]), []
        for index, name in enumerate(search["trials"]):
            trials = [arm["tuning"][index] for arm in arms.values()]
            values = [
                dict.fromkeys(show(each["settings"][key]) for each in trials if key in each["settings"])
                for key in names
            ]
            rows.append(
                [
                    name,
                    *(" / ".join(each) or EMPTY_CELL for each in values),
                    *map(loss, arms.values(), trials),
                ]
            )
        skipped = [
            f"{name} has no {join_names(keys)}, so its trials leave that out."
            for name, arm in arms.items()
            if (keys := [key for key in names if not any(key in each["settings"] for each in arm["tuning"])])
        ]
        yield Section(
            "Search", [["trial", *names.values(), *arms], *rows], skipped, note, picture=SEARCH_PLOT
        )


def baseline_needs(results: dict[str, Any]) -> Section:
    arms = challengers(results)
    bracketed = {name: arm["baseline_needs"] for name, arm in arms.items() if arm["baseline_needs"]}
    columns: dict[str, Column] = {
        "tokens": lambda times: cell(times["tokens"], "{:.2f}×"),
        "FLOPs": lambda times: cell(times["flops"], "{:.2f}×"),
        "seconds": lambda times: cell(times["seconds"], "{:.2f}×"),
    }
    notes = ["As multiples of the arm's own, interpolated between complete runs."] if bracketed else []
    if others := [name for name in arms if name not in bracketed]:
        notes.append(
            f"The runs of {results['baseline']} do not bracket the loss of {join_names(others)}, "
            "and nothing is extrapolated. --budgets=[0.5,2] adds shorter and longer ones."
        )
    heading = f"What {results['baseline']} needs to reach an arm's loss"
    return Section(heading, table(bracketed, columns) if bracketed else [], note=" ".join(notes))


def size_columns() -> dict[str, Column]:
    return {
        "model": lambda arm: arm["model"],
        "experts/token": lambda arm: cell(arm.get("experts_per_token") if varies(arm) else None, "{:.2f}"),
        "total": lambda arm: f"{arm['total_parameters']:,}",
        "active": lambda arm: f"{arm['active_parameters']:,}",
        "FLOPs/token": lambda arm: abbreviated(arm["flops_per_token"]),
    }


def costs(results: dict[str, Any]) -> Iterator[Section]:
    arms = results["arms"]
    note = "Active parameters and FLOPs follow the experts per token on the validation set."
    yield Section("Parameters", table(arms, size_columns()), note=note * any(map(varies, arms.values())))
    columns: dict[str, Column] = {
        "rate": lambda arm: f"{arm['learning_rate']:g}",
        "tokens/s": lambda arm: cell(arm["tokens_per_second"], "{:,.0f}"),
        "peak MiB": lambda arm: cell(arm["peak_memory_bytes"], "{:,.0f}", 2**20),
        "max violation": lambda arm: cell(arm["max_violation"], "{:.2f}"),
        "dead experts": lambda arm: cell(arm["dead_experts"], "{:.3g}"),
    }
    note = "Means over the seeds. The rate is muon_lr under Muon, and otherwise lr."
    yield Section("Training", table(arms, columns), note=note)


def reproduction(results: dict[str, Any]) -> Section:
    where = ", ".join(
        [*used_by_runs(results, "devices"), *(f"{name} kernels" for name in used_by_runs(results, "kernels"))]
    )
    machines = [
        f"{each['cpu']}, {each['threads']} thread{'s' * (each['threads'] > 1)} a run; {each['system']}, "
        f"Python {each['python']}, torch {each['torch']}, Lightning {each['lightning']}, "
        f"moe-lightning {each['moe_lightning']}"
        for each in results["machines"]
    ]
    data = results["data_sha256"] or "none, because the data was streamed"
    points = [f"Seeds {results['seeds']} on {where}", *machines, f"Data SHA-256: {data}"]
    if results.get("inputs"):
        points.append(f"study.json has digests of {join_names(results['inputs'])}")
    return Section("To repeat it", points=points, code=results["command"])


def details(results: dict[str, Any]) -> list[Section]:
    warnings = [Section("Caveats", points=results["caveats"])] if results["caveats"] else []
    needs = [baseline_needs(results)] * (results.get("clock") != "none")
    parts = losses(results), prices(results), needs, costs(results), tuning(results), warnings
    return [*(section for part in parts for section in part), reproduction(results)]


def plan(planned: dict[str, Any]) -> list[Section]:
    arms, baseline = planned["arms"], planned["baseline"]

    def match(name: str, parameters: str, off_by: float) -> str:
        return f"{name} is {off_by:+.1%} in {parameters} parameters from " + (
            "its MoE" if parameters == "total" else baseline
        )

    columns = size_columns() | {"seconds": lambda arm: cell(arm["estimated_train_seconds"], "{:,.0f}")}
    arm, rates = arms[baseline], planned["learning_rates"]
    passes = f"{arm['passes']:,.2f} passes over the data" if arm["passes"] else "streamed"
    timed = [name for name, each in challengers(planned).items() if each["equal_time"]]
    search, seconds = planned["search"], planned["estimated_seconds"]
    how_long = "as jobs" if seconds is None else f"about {format_duration(seconds)}"
    searched = search and (
        f"{len(search['trials'])} trials an arm of {join_names(search['settings'])}, "
        f"on seeds {planned['tuning_seeds']}"
    )
    points = [
        *(match(name, **each["match"]) for name, each in challengers(planned).items()),
        *(
            f"{name}'s size is planned: the report has the measured one"
            for name in arms
            if varies(arms[name])
        ),
        f"Seeds {planned['seeds']}; the baseline is {baseline}",
        *([f"Rates {rates}, chosen on seeds {planned['tuning_seeds']}"] if rates else []),
        *([searched] if search else []),
        f"{arm['tokens']:,} tokens in {arm['steps']:,} steps; {passes}",
        *([f"For each seed, {baseline} trains again for the time of {join_names(timed)}"] if timed else []),
        f"{planned['runs_left']} runs to go, {how_long}, in {planned['run_dir']}",
    ]
    warnings = list(plan_caveats(planned))
    return [
        Section("Plan", table(arms, columns), points),
        *[Section("Caveats", points=warnings)] * bool(warnings),
    ]
