"""Score a run on lm-evaluation-harness's tasks. The harness fetches their data."""

import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from moe_lightning.commands.output import print_fields, print_json, printable
from moe_lightning.commands.parsing import verb_parser
from moe_lightning.commands.progress import with_progress
from moe_lightning.errors import UserError, require
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.loading import load_model


def main(argv: list[str]) -> None:
    parser = verb_parser("evaluate", __doc__, json=True, allow=True)
    parser.add_argument("run", help="A run folder or a checkpoint.")
    parser.add_argument("--tasks", nargs="+", required=True, metavar="TASK", help="Tasks, groups or tags.")
    parser.add_argument("--include_path", help="A folder of task files of your own. They can run code.")
    parser.add_argument(
        "--num_fewshot", type=int | None, help="Examples in each prompt. Null: the task's own."
    )
    parser.add_argument("--limit", type=int | None, help="Documents of each task. Null: all.")
    parser.add_argument("--device", default="auto", help="Default: a CUDA card if there is one.")
    args = parser.parse_args(argv)
    require(args.limit is None or args.limit >= 1, f"--limit must be at least 1, not {args.limit}")
    require((args.num_fewshot or 0) >= 0, f"--num_fewshot must be 0 or more, not {args.num_fewshot}")
    require(
        not args.include_path or Path(args.include_path).is_dir(), f"there is no folder {args.include_path}"
    )
    require(
        find_spec("lm_eval"),
        'evaluate needs an extra. In the project\'s folder run: pip install ".[evaluate]"',
    )
    checkpoint = Checkpoint(args.run)
    tokenizer, model = checkpoint.open_tokenizer(), load_model(checkpoint, args.allow, args.device)

    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from moe_lightning.convert.harness import HarnessModel

    names = [name for given in args.tasks for name in given.split(",")]
    manager = TaskManager(include_path=args.include_path, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):  # the harness's thousands of tasks take seconds to list
        manager = TaskManager(include_path=args.include_path)
    for name in names:
        require(
            name in manager.all_tasks, f"there is no task {name!r}. `lm-eval ls tasks` lists the harness's"
        )
    try:
        with redirect_stdout(sys.stderr):  # some tasks print
            scored: Any = simple_evaluate(
                HarnessModel(model, tokenizer, with_progress),
                tasks=names,
                num_fewshot=args.num_fewshot,
                limit=args.limit,
                task_manager=manager,
                log_samples=False,
            )
    except UserError:
        raise
    except (ValueError, ImportError) as error:  # a task that is malformed, runs code, or lacks a package
        raise UserError(f"the harness stopped: {' '.join(str(error).split())}") from error
    if args.json:
        return print_json({"results": scored["results"]})
    for task, metrics in scored["results"].items():
        print(printable(task))
        print_fields(
            {f"  {printable(name).removesuffix(',none')}": v for name, v in metrics.items() if "," in name}
            or {"  metrics": "none"}
        )
