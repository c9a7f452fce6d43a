"""Decides which contests to run: which models, and which parts of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from moe_lightning.bench.cases import CPU_SHAPES, GPU_SHAPES, VOCABULARY, Case
from moe_lightning.bench.machine import choose_device
from moe_lightning.config.run_config import OwnClass, RunConfig
from moe_lightning.devices.cards import check_precision, is_before_ampere
from moe_lightning.devices.processors import bfloat16_unit
from moe_lightning.errors import UserError, require

SHAPES_BATCH_SIZE = 16  # for a shape that names none


@dataclass(frozen=True)
class Request:
    """What the user has asked for. Whatever the user has left open is chosen here."""

    parts: Sequence[str] | None
    shapes: Sequence[str] | None
    compile_transformers: bool | None
    names_model: bool  # by --config or a --model.arch flag
    names_batch_size: bool

    @property
    def wants_standard_shapes(self) -> bool:
        return not self.names_model and not self.shapes


class Contest(NamedTuple):
    part: str
    case: Case


def plan_contests(config: RunConfig, request: Request) -> list[Contest]:
    cases = _choose_cases(config, request)
    if request.parts:
        return _contests(request.parts, cases)
    if request.wants_standard_shapes and cases[0].device.type == "cpu":
        # Every part on every shape would take too long.
        return _contests(["step"], cases) + _contests(["layer", "decode", "scaling"], cases[:1])
    return _contests(["layer", "step", "decode"], cases)


def _configured_case(config: RunConfig) -> Case:
    """The model and the batch that `fit` would train with this config."""
    if isinstance(config.data, OwnClass) or config.module_class or config.optimizer or config.lr_scheduler:
        raise UserError("bench times our own module and optimiser. Leave out your classes")
    case = Case(
        arch=replace(config.arch, vocab_size=config.arch.vocab_size or VOCABULARY),
        batch_size=config.data.batch_size,
        device=choose_device(config.trainer.accelerator),
        precision=config.trainer.precision_name,
        optim=config.model.optim,
        backend=config.model.backend,
        compile=config.model.compile,
        checkpointing=config.model.activation_checkpointing,
    )
    check_precision(case.precision, case.device)
    return case


def _choose_cases(config: RunConfig, request: Request) -> list[Case]:
    case = _configured_case(config)
    device = case.device
    may_choose_precision = config.trainer.precision is None
    if device.type == "cpu" and may_choose_precision and bfloat16_unit() is not None:
        case = replace(case, also_mixed=True)
    if request.compile_transformers is None:
        case = replace(case, compile_transformers=request.wants_standard_shapes)
    else:
        case = replace(case, compile_transformers=request.compile_transformers)

    if request.names_model:
        require(
            not request.shapes,
            "--shapes and --config or --model.arch both say which model to time. Leave out one of them",
        )
        return [case]
    if not request.names_batch_size:
        case = replace(case, batch_size=SHAPES_BATCH_SIZE)
    if device.type == "cuda" and may_choose_precision:
        # transformers' grouped_mm is slow on float32 weights, which would flatter us.
        case = replace(case, precision="16-mixed" if is_before_ampere(device) else "bf16-true")
    standard_shapes = GPU_SHAPES if device.type == "cuda" else CPU_SHAPES
    return [case.with_shape(shape) for shape in request.shapes or standard_shapes]


def _contests(parts: Sequence[str], cases: list[Case]) -> list[Contest]:
    contests = []
    for part in dict.fromkeys(parts):  # each part once, in the order given
        if part == "scaling":
            contests += [Contest(part, case) for case in cases[0].scaled()]
            continue
        for case in cases:
            contests.append(Contest(part, case))
            if part == "layer" and case.arch.moe is not None:
                contests.append(Contest(part, replace(case, skewed=True)))
    require(contests, "--parts scaling varies the number of experts, and this model has none")
    return contests
