"""A forecast as plain sentences and tables, for the terminal and the report alike."""

import shlex
from collections.abc import Iterator
from typing import Any

from moe_lightning.forecast.plans import REACH
from moe_lightning.launch.runner import format_duration
from moe_lightning.study.sections import EMPTY_CELL, Section, abbreviated

MOST_DIFFERENCES = 4  # of a backtest, in a sentence


def plain(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"


def cost(entry: dict[str, Any]) -> str:
    """Of a budget, or anything else that has `seconds` or `flops`."""
    return format_duration(entry["seconds"]) if entry.get("seconds") else f"{entry['flops']:.3g} FLOPs"


def span(interval: list[float], pattern: str = ".4f") -> str:
    return f"{interval[0]:{pattern}} to {interval[1]:{pattern}}"


def grid(heads: list[str], rows: list[list[str | None]]) -> list[list[str]]:
    """Without the columns that no row fills."""
    kept = [index for index in range(len(heads)) if any(row[index] for row in rows)]
    cells = [[row[index] or EMPTY_CELL for index in kept] for row in rows]
    return [[heads[index] for index in kept], *cells] if rows else []


def having(results: dict[str, Any], key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, family[key]) for name, family in results["families"].items() if family.get(key))


def differences(runs: list[dict[str, Any]]) -> str:
    shown = sorted(runs, key=lambda run: (-run["active_parameters"] * run["tokens"], run["tokens"]))
    part = f", the largest {MOST_DIFFERENCES} of {len(runs)}" if len(runs) > MOST_DIFFERENCES else ""
    return f"{part}: " + "; ".join(
        f"{run['predicted']:+.4f} for a true {run['difference']:+.4f}" for run in shown[:MOST_DIFFERENCES]
    )


def laws(results: dict[str, Any]) -> Section:
    rows: list[list[str | None]] = []
    for name, law in having(results, "law"):
        family = results["families"][name]
        test = family["backtest"]
        rows.append(
            [name, str(len(family["runs"])), *(f"{value:.4g}" for value in law.values())]
            + [f"{family['fit_error']:.2%}", test and f"{test['compute_ratio']:.1f}×"]
            + [test and f"{test[key]:.2%}" for key in ("mean_error", "worst_error")]
        )
    heads = ["family", "runs", "E", "A", "α", "B", "β", "scatter", "backtest over", "mean error", "worst"]
    points = [
        f"{name} minus {results['baseline']} in the backtest{differences(test['runs'])}."
        for name, against in having(results, "against_baseline")
        if (test := against["backtest"])
    ]
    note = (
        "Loss = E + A/N^α + B/D^β, for N active parameters and D tokens. The backtest fits without the "
        "largest runs, and predicts them."
    )
    return Section("Laws", grid(heads, rows), points, note)


def plans(results: dict[str, Any]) -> Section:
    rows: list[list[str | None]] = [
        [name, plan["width"] and str(plan["width"])]
        + [
            plan[key] and abbreviated(plan[key])
            for key in ("active_parameters", "total_parameters", "tokens")
        ]
        + [plan["seconds"] and format_duration(plan["seconds"]), f"{plain(plan['compute_ratio'])}×"]
        + [f"{plan['val_loss']:.4f}", span(plan["interval"])]
        for name, plan in having(results, "plan")
    ]
    heads = [
        "family",
        "width",
        "active",
        "total",
        "tokens",
        "time",
        "of the largest run",
        "loss",
        "95% interval",
    ]
    limit = (
        results["max_parameters"] and f", with at most {abbreviated(results['max_parameters'])} parameters"
    )
    commands = [
        shlex.join(["moe-lightning", "fit", "--config", plan["config"]])
        for _, plan in having(results, "plan")
        if "config" in plan
    ]
    tuned = [
        f"{name} was tuned to " + ", ".join(f"{key}={value}" for key, value in settings.items()) + "."
        for name, settings in having(results, "tuned")
    ]
    return Section(f"Plans for {cost(results['budget'])}{limit or ''}", grid(heads, rows), tuned + commands)


def ladder(found: dict[str, Any]) -> Section:
    """What is to be trained, before it is."""
    rows: list[list[str | None]] = [
        [
            *(run["family"], str(run["width"]), abbreviated(run["active_parameters"])),
            *(abbreviated(run["total_parameters"]), abbreviated(run["tokens"]), str(run["batch_size"])),
            *(f"{run['flops']:.3g}", run["seconds"] and format_duration(run["seconds"])),
        ]
        for run in found["rungs"]
    ]
    time = f", or about {cost(found)} of one device" if found["seconds"] else ""
    tuning = f", {found['tuning_runs']} of them for tuning" if found["tuning_runs"] else ""
    points = [f"{found['runs']} runs{tuning}, of which {found['runs_left']} are left."]
    points.append(f"In all {found['flops']:.3g} FLOPs{time}.")
    if found["share_of_budget"]:
        points[-1] += f" That is {found['share_of_budget']:.2g} times the budget."
    if found["ladder_needed"]:
        points.append(refusal("any family", found["ladder_needed"]))
    heads = ["family", "width", "active", "total", "tokens", "batch", "FLOPs", "time"]
    return Section("Ladder", grid(heads, rows), points)


def verification(results: dict[str, Any]) -> Section:
    rows: list[list[str | None]] = []
    for name, plan in having(results, "plan"):
        real, seconds = plan["measured_val_loss"], plan["measured_seconds"]
        rows.append(
            [
                *(
                    name,
                    f"{plan['val_loss']:.4f}",
                    span(plan["interval"]),
                    f"{real:.4f}" if real else "diverged",
                ),
                *(real and f"{plan['error']:+.2%}", "yes" if plan["is_inside"] else "no"),
                seconds and format_duration(seconds),
            ]
        )
    points = [
        f"{name} minus {results['baseline']} is {against['measured_difference']:+.4f}, for a forecast of "
        f"{against['difference']:+.4f} ({span(against['interval'], '+.4f')})."
        + (
            f" That is a leverage of {leverage:.2f}, if {results['baseline']}'s plan was its best size."
            if (leverage := against["measured_leverage"])
            else ""
        )
        for name, against in having(results, "against_baseline")
        if "measured_difference" in against
    ]
    if lowest := results["measured_lowest"]:
        forecast = (
            "as forecast" if lowest == results["lowest"] else f"and the forecast was {results['lowest']}"
        )
        points.append(f"The lowest loss is that of {lowest}, {forecast}.")
    heads = ["family", "forecast", "95% interval", "measured", "error", "inside", "took"]
    return Section("Verification", grid(heads, rows), points)


def predictions(results: dict[str, Any]) -> Section:
    rows: list[list[str | None]] = [
        [
            *(each["family"], abbreviated(each["active_parameters"]), abbreviated(each["tokens"])),
            *(f"{plain(each['compute_ratio'])}×", f"{each['val_loss']:.4f}", span(each["interval"])),
        ]
        for each in results["predictions"]
    ]
    heads = ["family", "active", "tokens", "of the largest run", "loss", "95% interval"]
    return Section("Predictions", grid(heads, rows))


def against_baseline(results: dict[str, Any], name: str, against: dict[str, Any]) -> str:
    baseline, (unit,) = results["baseline"], results["budget"]
    opening = {
        "wins": f"{name} wins against {baseline}",
        "loses": f"{name} loses to {baseline}",
        "cannot tell": f"Cannot tell {name} from {baseline}",
    }[against["verdict"]]
    leverage, low, high = (
        f"{each:.2f}" if each else "beyond the ladder's reach"
        for each in (against["leverage"], *against["leverage_interval"])
    )
    measure = "FLOPs" if unit == "flops" else "assumed time" if results["flops_per_second"] else "time"
    crossing = against["crossing"] and (
        f"The laws cross at {cost({unit: against['crossing']})}, "
        f"above which {against['lower_above_crossing']} has the lower loss."
    )
    return (
        f"{opening}: {against['difference']:+.4f} (95% interval {span(against['interval'], '+.4f')}). "
        f"Its leverage in {measure} over the best {baseline} model is "
        f"{leverage} ({low} to {high}). {crossing or 'The laws do not cross within their reach.'}"
    )


def refusal(name: str, ladder: dict[str, Any]) -> str:
    sizes, tokens = (", ".join(map(abbreviated, ladder[key])) for key in ("active_parameters", "tokens"))
    runs = ladder.get("flags") or f"{sizes} parameters, each on {tokens} tokens"
    passes = ladder.get("passes") or 0
    return (
        f"No plan for {name}: the budget is {plain(ladder['compute_ratio'])} times its largest run, and the "
        f"limit is {REACH}. This ladder would serve, for {cost(ladder)}: {runs}."
        + f" Its longest runs would make {plain(passes)} passes over the data, so give it more."
        * (passes > 1)
    )


def verdict(results: dict[str, Any]) -> Section:
    points = [refusal(name, ladder) for name, ladder in having(results, "ladder_needed")]
    points += [
        against_baseline(results, name, against)
        for name, against in having(results, "against_baseline")
        if "verdict" in against
    ]
    if len(list(having(results, "law"))) > 2 and results["lowest"]:
        points.append(
            f"{results['winner']} wins against every other family."
            if results["winner"]
            else f"{results['lowest']} has the lowest forecast, but cannot be told from every other family."
        )
    return Section("Verdict", points=points or ["None: that takes plans for two families, one the baseline."])


def details(results: dict[str, Any]) -> list[Section]:
    parts = [laws(results)]
    if "predictions" in results:
        parts.append(predictions(results))
    if any(having(results, "plan")):
        parts.append(plans(results))
    if "measured_lowest" in results:
        parts.append(verification(results))
    return parts


def conclusions(results: dict[str, Any]) -> list[Section]:
    parts = [verdict(results)] if results["budget"] else []
    return parts + ([Section("Caveats", points=results["caveats"])] if results["caveats"] else [])
