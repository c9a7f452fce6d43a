"""Time our model beside its dense twin, the reference loop and transformers, on one device.

It times a set of standard shapes. With --config or any --model.arch flag it times that model instead.
No data is read.
"""

import sys
from dataclasses import asdict

from moe_lightning.bench.cases import SHAPE_FORMS
from moe_lightning.bench.contest import WORKLOADS, run_contest
from moe_lightning.bench.machine import measure_setup
from moe_lightning.bench.plan import Request, plan_contests
from moe_lightning.bench.report import format_contest, format_setup
from moe_lightning.commands.output import print_json
from moe_lightning.commands.parsing import add_json_flag
from moe_lightning.config.parser import Parser
from moe_lightning.devices.out_of_memory import explained_out_of_memory
from moe_lightning.errors import require
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.training.fitting.setup import RunSetup


def add_flags(parser: Parser) -> None:
    add_json_flag(parser)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=list(WORKLOADS),
        help="What to time. Each part is timed on every shape, except scaling, which uses only the first.",
    )
    parser.add_argument("--shapes", nargs="+", help=f"The models to time. Each is {SHAPE_FORMS}.")
    parser.add_argument(
        "--compile_transformers",
        type=bool | None,
        default=None,
        help="Also time transformers under torch.compile, which takes minutes. "
        "By default that is done for the standard shapes only.",
    )
    parser.add_argument(
        "--repeats",
        type=int,
        default=7,
        help="The number of rounds, in each of which every model is timed once.",
    )
    parser.add_argument(
        "--default_allocator",
        action="store_true",
        help="Leave malloc's settings alone. By default it is told to keep freed memory, as in fit.",
    )


def main(argv: list[str]) -> None:
    run_setup = RunSetup.from_argv(argv, "bench", __doc__, add_flags)
    arguments = run_setup.arguments
    flags = run_setup.flags
    require(flags.repeats >= 1, f"--repeats must be at least 1, not {flags.repeats}")
    request = Request(
        parts=flags.parts,
        shapes=flags.shapes,
        compile_transformers=flags.compile_transformers,
        names_model=bool(arguments.files or arguments.flagged("model.arch")),
        names_batch_size=arguments.flagged("data.batch_size") is not None,
    )
    contests = plan_contests(run_setup.config, request)

    keeps_freed_memory = False if flags.default_allocator else keep_freed_memory()
    setup = measure_setup(contests[0].case, keeps_freed_memory)
    stream = sys.stderr if flags.json else sys.stdout
    print(format_setup(setup), file=stream, flush=True)
    results = []
    for part, case in contests:
        with explained_out_of_memory(f"Lower --data.batch_size for {part} {case.shape}"):
            result = run_contest(part, case, flags.repeats, setup.matmul_rates)
        print(f"\n{format_contest(result)}", file=stream, flush=True)
        results.append(result.to_json())
    if flags.json:
        print_json({**asdict(setup), "results": results})
