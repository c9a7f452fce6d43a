"""Score a run on lm-evaluation-harness's tasks. The harness fetches their data."""

from dataclasses import asdict

from moe_lightning.commands.output import print_fields, print_json, printable
from moe_lightning.commands.parsing import Parser, verb_parser
from moe_lightning.commands.progress import with_progress
from moe_lightning.inference.alterations import Alterations
from moe_lightning.inference.tasks import TaskResults, TaskSettings, evaluate_run


def make_parser() -> Parser:
    parser = verb_parser("evaluate", __doc__, json=True, allow=True)
    parser.add_argument("run", help="A run folder or a checkpoint.")
    parser.add_argument(
        "--tasks", nargs="+", required=True, metavar="TASK", help="The harness's tasks, groups or tags."
    )
    parser.add_argument("--include_path", help="A folder of task files of your own. They can run code.")
    parser.add_argument(
        "--num_fewshot",
        type=int | None,
        help="How many solved examples each prompt has. By default the task decides.",
    )
    parser.add_argument(
        "--limit", type=int | None, help="How many documents of each task to score. By default all."
    )
    parser.add_argument("--device", default="auto", help="Where the model runs. auto takes a GPU, if any.")
    return parser


def main(argv: list[str]) -> None:
    args = make_parser().parse_args(argv)
    tasks = ",".join(args.tasks).split(",")  # the harness's own command takes them with commas
    settings = TaskSettings(tasks, args.include_path, args.num_fewshot, args.limit)
    results, alterations = evaluate_run(args.run, settings, args.allow, args.device, with_progress)
    if args.json:
        print_json({"results": results, **asdict(alterations)})
    else:
        print_results(results)
        print_alterations(alterations)


def print_results(results: TaskResults) -> None:
    for task, entries in results.items():
        print(printable(task))
        metrics = {}
        for key, value in entries.items():
            if "," in key:  # the other entries describe the task
                name = printable(key).removesuffix(",none")
                metrics[f"  {name}"] = value
        print_fields(metrics or {"  metrics": "none"})


def print_alterations(alterations: Alterations) -> None:
    if alterations.cut_requests:
        print(
            f"{alterations.cut_requests:,} of {alterations.requests:,} requests were cut at their start, to "
            f"fit the context of {alterations.context_length:,} tokens. A lower --num_fewshot shortens them."
        )
    if alterations.unknown_characters:
        print(
            f"The requests held {alterations.unknown_characters:,} characters that the model never saw. "
            "In an answer, each cost as much as a blind guess among all of Unicode."
        )
