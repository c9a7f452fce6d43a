"""Time our model beside its dense twin, the reference loop and transformers, on one device.

It times standard shapes, or with --config or any --model.arch flag, that model. No data is read.
"""

import sys
from dataclasses import replace

import torch

from moe_lightning.bench.cases import CPU_SHAPES, GPU_SHAPES, SHAPE_FORMS, VOCABULARY, Case
from moe_lightning.bench.contest import WORKLOADS, run_contest
from moe_lightning.bench.report import describe_setup, format_contest, format_setup
from moe_lightning.bench.timing import matmul_rate
from moe_lightning.commands.config import lookup
from moe_lightning.commands.output import print_json
from moe_lightning.commands.parsing import Parser, add_json_flag
from moe_lightning.commands.settings import Settings, read_settings
from moe_lightning.devices.cards import check_precision, is_before_ampere, resolve_device
from moe_lightning.devices.out_of_memory import explained_out_of_memory
from moe_lightning.devices.processors import bfloat16_unit
from moe_lightning.errors import UserError, require
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.training.lightning.trainer import precision_name

SHAPES_BATCH_SIZE = 16


def add_flags(parser: Parser) -> None:
    add_json_flag(parser)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=list(WORKLOADS),
        help="What to time, on every shape. scaling takes the first alone.",
    )
    parser.add_argument("--shapes", nargs="+", help=f"Each as {SHAPE_FORMS}.")
    parser.add_argument(
        "--compile_transformers",
        type=bool | None,
        default=None,
        help="Also time transformers under torch.compile, which takes minutes. Null: on the standard shapes.",
    )
    parser.add_argument("--repeats", type=int, default=7, help="Rounds in which the contenders take turns.")
    parser.add_argument(
        "--default_allocator", action="store_true", help="Leave malloc as it is, which fit does not."
    )


def choose_device(accelerator: str) -> torch.device:
    accelerator = resolve_device(accelerator)
    if accelerator == "cpu":
        return torch.device("cpu")
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or accelerator not in ("gpu", present.type):
        raise UserError(f"there is no device for trainer.accelerator={accelerator} here. Use auto or cpu")
    return present


def read_cases(settings: Settings) -> tuple[list[Case], bool]:
    """The models to time, and whether they are the standard ones."""
    given, trainer, model = (
        settings.arguments,
        settings.values["trainer"],
        settings.build_module(settings.arch),
    )
    require(
        not any(
            lookup(settings.values, f"{key}.class_path")
            for key in ("model", "data", "optimizer", "lr_scheduler")
        ),
        "bench times our own module and optimiser. Leave out your classes",
    )
    device, shapes = choose_device(trainer["accelerator"]), settings.config.shapes
    case = Case(
        replace(settings.arch, vocab_size=settings.arch.vocab_size or VOCABULARY),
        settings.values["data"]["batch_size"],
        device,
        precision_name(trainer),
        model.optim,
        model.backend,
        model.compiles,
        model.activation_checkpointing,
    )
    check_precision(case.precision, device)
    own_model, wanted = bool(given.files or given.flagged("model.arch")), settings.config.compile_transformers
    case = replace(
        case,
        also_mixed=device.type == "cpu" and trainer["precision"] is None and bfloat16_unit() is not None,
        compile_transformers=not (own_model or shapes) if wanted is None else wanted,
    )
    if own_model:
        require(
            not shapes, "--shapes stands in for a config. Leave out either it, or --config and --model.arch"
        )
        return [case], False
    if not given.flagged("data.batch_size"):
        case = replace(case, batch_size=SHAPES_BATCH_SIZE)
    if device.type == "cuda" and trainer["precision"] is None:
        # transformers' grouped_mm is slow on float32 weights
        case = replace(case, precision="16-mixed" if is_before_ampere(device) else "bf16-true")
    standard = GPU_SHAPES if device.type == "cuda" else CPU_SHAPES
    return [case.with_shape(shape) for shape in shapes or standard], not shapes


def plan(parts: list[str], cases: list[Case]) -> list[tuple[str, Case]]:
    contests = []
    for part in dict.fromkeys(parts):
        chosen = cases[0].scaled() if part == "scaling" else cases
        if part == "layer":
            chosen = [
                replace(c, skewed=skew) for c in cases for skew in (False, True) if c.arch.moe or not skew
            ]
        contests += [(part, case) for case in chosen]
    require(contests, "scaling varies the number of experts, and this model has none")
    return contests


def main(argv: list[str]) -> None:
    settings = read_settings(argv, "bench", __doc__, add_flags)
    flags = settings.config
    require(flags.repeats >= 1, f"--repeats must be at least 1, not {flags.repeats}")
    cases, standard = read_cases(settings)
    first = cases[0]
    if flags.parts:
        contests = plan(flags.parts, cases)
    elif standard and first.device.type == "cpu":  # everything on every shape would take too long
        contests = plan(["step"], cases) + plan(["layer", "decode", "scaling"], [first])
    else:
        contests = plan(["layer", "step", "decode"], cases)

    keeps_memory = not flags.default_allocator and keep_freed_memory()
    rates = {
        case.precision: matmul_rate(case.device, case.product_dtype) for case in first.in_each_precision()
    }
    setup, results = describe_setup(first, rates, keeps_memory), []
    stream = sys.stderr if flags.json else sys.stdout
    print(format_setup(setup), file=stream, flush=True)
    for part, case in contests:
        with explained_out_of_memory(f"Lower --data.batch_size for {part} {case.shape}"):
            results.append(run_contest(part, case, flags.repeats, rates))
        print(f"\n{format_contest(results[-1])}", file=stream, flush=True)
    if flags.json:
        print_json({**setup, "results": results})
