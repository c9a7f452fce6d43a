"""The bank of small runs on which `forecast` was designed: score the forecast on it, or train it again.

    python benchmarks/forecast_bank.py
    python benchmarks/forecast_bank.py --train again.csv --stories FOLDER

forecast_bank.csv has a row for each run. `--train` repeats each row that its file does not hold yet, in about
17 minutes of one core. `--stories` is a sample of TinyStories, of 6 million characters.
"""

import argparse
import csv
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import yaml

from moe_lightning import fit
from moe_lightning.forecast.ladder.runs import unwatched
from moe_lightning.forecast.ladder.scaling import scaled, with_adamw_rates_times
from moe_lightning.forecast.laws.fitting import LawFit
from moe_lightning.forecast.laws.intervals import Predictor, backtest
from moe_lightning.forecast.laws.law import FinishedRun
from moe_lightning.study.design.arms import Arm, ArmSize
from moe_lightning.study.design.definition import ArmDefinition
from moe_lightning.training.fitting.setup import RunSetup

BANK = Path(__file__).with_suffix(".csv")
RECIPES = {
    "stories": ["--config=characters"],
    "code": ["--config=quickstart", "--model.optim.lr=0.03", "--model.optim.muon_lr=0.03"],
}
FAMILIES = {"moe": [], "dense": ["--model.arch.moe=null"]}
LAST_STAGE = 2.5e11  # the larger runs are the targets
MEASURED = ("active_parameters", "total_parameters", "tokens", "flops", "val_loss")

Row = dict[str, str]


class Score(NamedTuple):
    corpus: str
    family: str
    target: FinishedRun
    forecast: float
    half_width: float  # of its interval, in ln(loss)

    @property
    def error(self) -> float:
        return self.forecast / self.target.val_loss - 1


def read_rows(file: Path) -> list[Row]:
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def runs_by_rule(rows: Sequence[Row], corpus: str, family: str) -> list[FinishedRun]:
    return [
        FinishedRun(*(float(row[key]) for key in ("active_parameters", "tokens", "val_loss", "flops")))
        for row in rows
        if (row["corpus"], row["family"], row["change"]) == (corpus, family, "")
    ]


def scores(rows: Sequence[Row]) -> Iterator[Score]:
    """The forecast of each target from the runs up to the last stage."""
    for corpus in RECIPES:
        runs = {family: runs_by_rule(rows, corpus, family) for family in FAMILIES}
        kept = {family: [run for run in own if run.flops < 1.1 * LAST_STAGE] for family, own in runs.items()}
        predictor = Predictor(LawFit(kept, {}), backtest(kept, {}))
        for family, own in runs.items():
            for run in own:
                if run not in kept[family]:
                    forecast = predictor.loss(family, run.scale)
                    yield Score(corpus, family, run, forecast, predictor.error(family, run.scale))


def report(rows: Sequence[Row]) -> None:
    for score in scores(rows):
        print(
            f"{score.corpus}, {score.family}, {score.target.flops / LAST_STAGE:.0f} times the last stage: "
            f"{score.forecast:.3f} (up to +{score.half_width:.1%}) for {score.target.val_loss:.3f}, "
            f"an error of {score.error:+.1%}"
        )
    keys = ("corpus", "family", "stage", "width")
    by_rule = {tuple(map(row.get, keys)): float(row["val_loss"]) for row in rows if not row["change"]}
    for row in rows:
        if row["change"]:
            change = float(row["val_loss"]) / by_rule[tuple(map(row.get, keys))] - 1
            print(
                f"{row['corpus']}, width {row['width']}, {row['change']}: {change:+.1%} from the rule's loss"
            )


def family_arm(corpus: str, family: str, stories: str) -> Arm:
    source = [f"--data.source={stories}"] if corpus == "stories" else []
    setup = RunSetup.from_argv([*RECIPES[corpus], *FAMILIES[family], *source])
    arch = setup.open_data()
    tokens_per_step = setup.config.data.batch_size * arch.context_length
    return Arm(ArmDefinition(family), setup.config.with_arch(arch), ArmSize.of(arch), tokens_per_step)


def train(row: Row, arm: Arm) -> Row:
    factor = float(row["rate_factor"])
    config = scaled(arm, int(row["width"]), int(row["tokens"])).config
    config = with_adamw_rates_times(config, factor).with_optim(muon_lr=factor * config.model.optim.muon_lr)
    config = config.with_data(batch_size=int(row["batch_size"])).with_steps(int(row["steps"]))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.yaml")
        run = unwatched(replace(arm, config=config).run(int(row["seed"]), file.parent))
        file.write_text(yaml.safe_dump(run.config.to_dict()), encoding="utf-8")
        summary = fit(
            str(file), {"model.arch.n_layers": int(row["layers"]), "run_dir": f"{folder}/run"}
        ).summary
    summary = summary | {"flops": summary["flops_per_token"] * summary["tokens"]}
    return row | {key: str(round(summary[key], 5)) for key in MEASURED}


def train_again(file: Path, stories: str) -> None:
    bank = read_rows(BANK)
    if not file.exists():
        file.write_text(",".join(bank[0]) + "\n", encoding="utf-8")
    for row in bank[len(read_rows(file)) :]:
        trained = train(row, family_arm(row["corpus"], row["family"], stories))
        with file.open("a", encoding="utf-8") as lines:
            lines.write(",".join(trained.values()) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, help="The table to train into, or to continue.")
    parser.add_argument("--stories", help="The corpus of the rows called stories.")
    flags = parser.parse_args()
    if flags.train:
        if not flags.stories:
            parser.error("--train needs --stories")
        train_again(flags.train, flags.stories)
    report(read_rows(flags.train or BANK))


if __name__ == "__main__":
    main()
