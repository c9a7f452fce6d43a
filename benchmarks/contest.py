"""Sets our speedrun against a tuned Mixtral under transformers' Trainer, which gets five times as long.

Both have the same tokenizer, training text and held-out bytes, on the same cores and in float32. There are
three stages. `timing` finds how many steps of each candidate fit into the time. `tuning` trains the Mixtral
for that many steps at each rate, then with each other batch, then at each other size, and keeps the best so
far. `contest` times both sides. The first two are stored in --folder and not repeated, and only `tuning` may
run on a busy machine. With one size, one batch and one rate there is nothing to tune.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.contest_peer import HEAD_WIDTH, IMPLEMENTATIONS, Shape, bits_per_byte, step_seconds, train
from moe_lightning import CorpusDataModule, UserError, fit, load
from moe_lightning.errors import require
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.launch.provenance import cpu_name
from moe_lightning.quiet import hush_libraries
from moe_lightning.runs.atomic import write_text
from moe_lightning.runs.command_line import python_arguments
from moe_lightning.training.fitting.setup import RunSetup

OUR_SHARE = 1 / 5  # of the time that the Mixtral really took
TUNING_SEED = 1000
TIMING_SHARE = 0.03  # of --seconds, for each candidate and each implementation of the experts


@dataclass(frozen=True)
class Candidate:
    size: tuple[int, ...]
    batch: tuple[int, ...]
    rate: float

    @property
    def shape(self) -> Shape:
        return Shape(*self.size, *self.batch)

    def __str__(self) -> str:
        return f"{self.shape}, rate {self.rate:g}"


@dataclass(frozen=True)
class Pace:
    implementation: str
    steps: int


def tune(choices: dict[str, list[Any]], loss_of: Callable[[Candidate], float]) -> dict[Candidate, float]:
    """The loss of each trial. It begins with the first of all choices, and varies one setting at a time."""
    best = Candidate(**{name: values[0] for name, values in choices.items()})
    losses: dict[Candidate, float] = {}
    for name, values in choices.items():
        for candidate in [replace(best, **{name: value}) for value in values]:
            if candidate not in losses:
                loss = loss_of(candidate)
                losses[candidate] = loss if math.isfinite(loss) else math.inf
        best = min(losses, key=losses.__getitem__)
    return losses


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Contest:
    def __init__(self, flags: argparse.Namespace, settings: dict[str, Any]) -> None:
        self.flags = flags
        self.settings = {**settings, "trainer.accelerator": "cpu", "trainer.precision": "32-true"}
        setup = RunSetup(python_arguments("fit", flags.config, self.settings))
        setup.open_data()
        assert isinstance(setup.datamodule, CorpusDataModule)
        self.data = setup.datamodule
        require(
            self.data.document_end is None,
            "the contest is for plain text, since the Mixtral gets no mask between documents. "
            "Pass --data.document_mask=false and --data.loss_on=all",
        )
        self.held_out = list(self.data.val_dataloader())
        self.machine = {
            "processor": cpu_name(),
            "cores": flags.cores,
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
        }

    def stored(self, name: str, conditions: dict[str, Any], compute: Callable[[], Any]) -> Any:
        """What `compute` gave under these conditions, from the file `name` if it is there."""
        path = self.flags.folder / name
        key = json.loads(json.dumps(conditions))
        entries = json.loads(path.read_text()) if path.exists() else []
        for entry in entries:
            if entry["conditions"] == key:
                return entry["result"]
        result = compute()
        write_text(path, json.dumps([*entries, {"conditions": key, "result": result}], indent=1))
        return result

    def time_steps(self, shape: Shape) -> dict[str, float]:
        seconds = TIMING_SHARE * self.flags.seconds
        with threads(self.flags.cores):
            return {name: step_seconds(self.data, shape, name, seconds) for name in IMPLEMENTATIONS}

    def pace(self, times: dict[str, float]) -> Pace:
        fastest = min(times, key=times.__getitem__)
        return Pace(fastest, max(1, round(self.flags.seconds / times[fastest])))

    def stored_pace(self, shape: Shape) -> Pace:
        conditions = {**asdict(shape), "vocab_size": self.data.text_tokenizer.vocab_size, **self.machine}
        return self.pace(self.stored("timings.json", conditions, lambda: self.time_steps(shape)))

    def trial(self, candidate: Candidate) -> float:
        shape = candidate.shape
        pace = self.stored_pace(shape)

        def compute() -> float:
            trained = train(self.data, shape, pace.implementation, candidate.rate, pace.steps, TUNING_SEED)
            return bits_per_byte(trained.model, shape.context, self.held_out)

        conditions = {
            **asdict(candidate),
            **asdict(pace),
            "data": self.data.settings(),
            "data_sha256": self.data.data_sha256,
            "transformers": transformers.__version__,
        }
        loss = self.stored("trials.json", conditions, compute)
        print(f"{candidate}, {pace.steps:,} steps: {loss:.3f} bits per byte", flush=True)
        return loss

    def theirs(self, candidate: Candidate, seed: int) -> dict[str, Any]:
        shape = candidate.shape
        pace = self.pace(self.time_steps(shape))  # again, since the machine's speed drifts
        with threads(self.flags.cores):
            trained = train(self.data, shape, pace.implementation, candidate.rate, pace.steps, seed)
        loss = bits_per_byte(trained.model, shape.context, self.held_out)
        return {**asdict(pace), "seconds": trained.step_ends[-1], "bits_per_byte": loss}

    def ours(self, seconds: float, seed: int) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch, threads(self.flags.cores):
            own = {"budget": f"{seconds:.3f}s", "seed_everything": seed, "run_dir": Path(scratch, "run")}
            run = fit(self.flags.config, {**self.settings, **own})
            model, tokenizer = load(run.folder, allow=run.record.config.arch.own_classes)
        assert run.summary["data_sha256"] == self.data.data_sha256
        assert tokenizer.to_dict() == self.data.text_tokenizer.to_dict()
        loss = bits_per_byte(model, model.arch.context_length, self.held_out)
        return {"steps": run.summary["steps"], "seconds": run.summary["train_seconds"], "bits_per_byte": loss}

    def run(self) -> None:
        flags = self.flags
        choices = {"rate": flags.rates, "batch": flags.batches, "size": flags.sizes}
        best = Candidate(flags.sizes[0], flags.batches[0], flags.rates[0])
        losses = {}
        if any(len(values) > 1 for values in choices.values()):
            for shape in [Shape(*size, *batch) for size in flags.sizes for batch in flags.batches]:
                pace = self.stored_pace(shape)
                print(f"{shape}: {pace.steps:,} steps fit, with {pace.implementation} experts", flush=True)
            if flags.until == "timing":
                return
            losses = tune(choices, self.trial)
            best = min(losses, key=losses.__getitem__)
            print(f"The best of {len(losses)} trials is {best}.")
            if len(flags.rates) > 1 and best.rate in (min(flags.rates), max(flags.rates)):
                print("That rate is at the edge of those that were tried. Add one beyond it to --rates.")
        if flags.until == "contest":
            self.compete(best, losses)

    def compete(self, best: Candidate, trials: dict[Candidate, float]) -> None:
        rounds = []
        for seed in self.flags.seeds:
            theirs = self.theirs(best, seed)
            ours = self.ours(OUR_SHARE * theirs["seconds"], seed)
            rounds.append({"seed": seed, "mixtral": theirs, "ours": ours})
            for name, side in (("Mixtral", theirs), (self.flags.config, ours)):
                print(
                    f"seed {seed}, {name}: {side['bits_per_byte']:.3f} bits per byte "
                    f"after {side['steps']:,} steps in {side['seconds']:.1f} s",
                    flush=True,
                )
        results = {
            **self.machine,
            "config": self.flags.config,
            "data_sha256": self.data.data_sha256,
            "held_out_bytes": sum(int(batch["bytes"].sum()) for batch in self.held_out),
            "mixtral": asdict(best),
            "trials": [{**asdict(each), "bits_per_byte": loss} for each, loss in trials.items()],
            "rounds": rounds,
        }
        path = self.flags.folder / "results.json"
        write_text(path, json.dumps(results, indent=1))
        print(f"The times leave out start-up and scoring on both sides. All figures are in {path}.")


def whole_numbers(names: str) -> dict[str, Any]:
    """The options of a flag whose values are written as `names` is, such as ROWS,CONTEXT."""

    def parse(text: str) -> tuple[int, ...]:
        words = text.split(",")
        if len(words) != len(names.split(",")) or not all(word.isdigit() and int(word) for word in words):
            raise argparse.ArgumentTypeError(f"write {text!r} as {names}, in numbers above 0")
        return tuple(map(int, words))

    return {"type": parse, "metavar": names, "nargs": "+"}


def parse_flags(argv: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Any --data.KEY=VALUE of fit's applies to both sides, such as --data.source=my.txt.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--config", default="speedrun", help="Our side.")
    add("--seconds", type=float, default=60.0, help="The Mixtral's training time.")
    add("--cores", type=int, default=2, help="The threads of all that is timed.")
    sizes = [(64, 2, 128), (96, 1, 96), (96, 2, 96)]
    add("--sizes", default=sizes, help="The Mixtral's.", **whole_numbers("WIDTH,LAYERS,EXPERT_HIDDEN"))
    add("--batches", default=[(16, 128), (8, 128)], help="The Mixtral's.", **whole_numbers("ROWS,CONTEXT"))
    add("--rates", default=[6e-3, 3e-3, 1.2e-2], type=float, nargs="+", help="The Mixtral's peak rates.")
    add("--seeds", default=[0], type=int, nargs="+", help="Each is a round of the contest.")
    add("--until", default="contest", choices=["timing", "tuning", "contest"], help="The last stage to run.")
    add("--folder", default=Path("runs/contest"), type=Path, help="Where the figures are stored.")
    flags, rest = parser.parse_known_args(argv)
    words = [part for word in rest for part in (word.split("=", 1) if word.startswith("--") else [word])]
    names = words[::2]
    if len(words) % 2 or not all(name.startswith("--data.") for name in names):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if min(flags.seconds, flags.cores, *flags.rates) <= 0:
        parser.error("--seconds, --cores and --rates must be above 0")
    if any(width % HEAD_WIDTH for width, _, _ in flags.sizes):
        parser.error(f"a width in --sizes must be a multiple of {HEAD_WIDTH}, which is that of a head")
    return flags, {name.removeprefix("--"): value for name, value in zip(names, words[1::2], strict=True)}


def main(argv: list[str]) -> None:
    flags, settings = parse_flags(argv)
    flags.folder.mkdir(parents=True, exist_ok=True)
    Contest(flags, settings).run()


if __name__ == "__main__":
    hush_libraries()
    keep_freed_memory()  # this speeds up both sides
    try:
        main(sys.argv[1:])
    except UserError as error:
        sys.exit(f"error: {error}")
