"""Time our model beside its dense twin, the reference loop and transformers, on one device.

It times a set of standard shapes. With --config or any --model.arch flag it times that model instead.
No data is read.
"""

import sys
from dataclasses import asdict, replace

from moe_lightning.bench.cases import SHAPE_FORMS, VOCABULARY, Case
from moe_lightning.bench.contest import WORKLOADS, run_contest
from moe_lightning.bench.machine import choose_device, measure_setup
from moe_lightning.bench.plan import Request, plan_contests
from moe_lightning.bench.report import format_contest, format_setup
from moe_lightning.commands.config import lookup
from moe_lightning.commands.output import print_json
from moe_lightning.commands.parsing import Parser, add_json_flag
from moe_lightning.commands.settings import Settings, read_settings
from moe_lightning.devices.cards import check_precision
from moe_lightning.devices.out_of_memory import explained_out_of_memory
from moe_lightning.errors import require
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.training.lightning.trainer import precision_name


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


def configured_case(settings: Settings) -> Case:
    trainer = settings.values["trainer"]
    model = settings.build_module(settings.arch)
    for key in ("model", "data", "optimizer", "lr_scheduler"):
        require(
            not lookup(settings.values, f"{key}.class_path"),
            "bench times our own module and optimiser. Leave out your classes",
        )
    case = Case(
        replace(settings.arch, vocab_size=settings.arch.vocab_size or VOCABULARY),
        settings.values["data"]["batch_size"],
        choose_device(trainer["accelerator"]),
        precision_name(trainer),
        model.optim,
        model.backend,
        model.compiles,
        model.activation_checkpointing,
    )
    check_precision(case.precision, case.device)
    return case


def main(argv: list[str]) -> None:
    settings = read_settings(argv, "bench", __doc__, add_flags)
    flags = settings.config
    require(flags.repeats >= 1, f"--repeats must be at least 1, not {flags.repeats}")
    request = Request(
        parts=flags.parts,
        shapes=flags.shapes,
        compile_transformers=flags.compile_transformers,
        names_model=bool(settings.arguments.files or settings.arguments.flagged("model.arch")),
        names_batch_size=bool(settings.arguments.flagged("data.batch_size")),
        names_precision=settings.values["trainer"]["precision"] is not None,
    )
    contests = plan_contests(configured_case(settings), request)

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
