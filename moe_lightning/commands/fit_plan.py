"""What `fit` says before it trains."""

import torch

from moe_lightning.commands.output import printable
from moe_lightning.commands.shell import short
from moe_lightning.config.run_config import RunConfig
from moe_lightning.devices.processors import precision_advice
from moe_lightning.kernels.native.library import describe_kernels, multiplies_in
from moe_lightning.model.accounting import measure
from moe_lightning.model.architecture import Architecture
from moe_lightning.report.numbers import format_ratio
from moe_lightning.training.fitting.attempt import Attempt
from moe_lightning.training.summary import Conditions


def describe_plan(attempt: Attempt) -> dict[str, str | None]:
    config = attempt.record.config
    arch = config.arch
    data = attempt.setup.datamodule
    size = measure(arch)
    kind = arch.describe_experts()
    if arch.lookup is not None:
        kind += f"; a lookup table of {arch.lookup.rows:,} rows"
    parameters = f"{size.total_parameters:,} total, {size.active_parameters:,} active"
    if config.module_class is not None:
        parameters += ", unless your module changes the model"
    balancers = [f"{name}: {spec['class_path']}" for name, spec in config.model.balancers.items() if spec]
    previews = getattr(data, "previews", [])
    starts_from = None
    if attempt.setup.start is not None and attempt.first_step == 0:
        starts_from = f"the weights and the tokenizer of {attempt.setup.start.describe()}"
    return {
        "model": f"{kind}; depth {arch.n_layers}, width {arch.d_model}; vocabulary {arch.vocab_size:,}",
        "parameters": parameters,
        "not counted": "; ".join(size.uncounted) or None,
        "balancers": ", ".join(balancers) or None,
        "classes": ", ".join(_own_classes(config)) or None,
        "starts from": starts_from,
        "data": printable(", ".join(getattr(data, "val_names", [type(data).__name__]))),
        "read as": "; ".join(each.read_as for each in previews) or None,
        "begins": ", ".join(repr(each.start) for each in previews) or None,
        "records": _records(attempt.conditions, is_streamed=getattr(data, "stream", False)),
        "validation": describe_validation(attempt.conditions.validated_on, attempt.conditions.val_left_out),
        "tokens": _length(attempt),
        "back end": _back_end(attempt.conditions),
        "precision": _why_this_precision(attempt),
        "speed": _advice_on_speed(attempt.conditions, arch),
        "run folder": short(attempt.folder.path) if attempt.folder else "none, for a fast_dev_run",
        "continuing": f"from step {attempt.first_step}" if attempt.first_step else None,
        "kept": f"what it had ended with, as {short(attempt.kept)}" if attempt.kept else None,
        "changed": "; ".join(map(str, attempt.changes)) or None,
    }


def _records(conditions: Conditions, is_streamed: bool) -> str | None:
    if not conditions.records:
        return None
    counted = f"{conditions.records:,} that were read ahead" if is_streamed else f"{conditions.records:,}"
    if not conditions.records_cut and not conditions.records_left_out:
        return f"packed whole; all {counted} fit into the context"
    return (
        f"packed whole; of {counted}, {conditions.records_cut:,} are cut at a turn and "
        f"{conditions.records_left_out:,} left out, as too long for the context"
    )


def describe_validation(validated_on: str | None, left_out: float | None) -> str | None:
    if validated_on is None:
        return None
    if not left_out:
        return printable(validated_on)
    return f"{printable(validated_on)}, less the {left_out:.1%} of it that is trained on too"


def _own_classes(config: RunConfig) -> list[str]:
    names = [config.module_class.class_path] if config.module_class else []
    names += config.arch.own_classes
    return names + [spec["class_path"] for spec in (config.optimizer, config.lr_scheduler) if spec]


def _length(attempt: Attempt) -> str:
    config = attempt.record.config
    steps = config.trainer.max_steps
    windows = attempt.record.training.windows_per_step
    if windows is None:
        return f"{steps:,} steps"
    tokens = steps * windows * config.arch.context_length
    corpus_tokens = attempt.conditions.corpus_tokens
    if config.trainer.overfit_batches:
        passes = f"the first {config.trainer.overfit_batches} batches, again and again"
    elif corpus_tokens:
        passes = f"{format_ratio(tokens / corpus_tokens)} passes over the data's {corpus_tokens:,}"
    else:
        passes = "streamed"
    budget = attempt.record.budget_seconds
    timed = f", timed to take {budget:,.0f} s" if budget and not attempt.first_step else ""
    with_padding = " with padding" if attempt.conditions.records else ""
    return f"{tokens:,}{with_padding} in {steps:,} steps{timed}; {passes}"


def _back_end(conditions: Conditions) -> str:
    text = f"{conditions.backend} on {conditions.device}"
    if conditions.processes > 1:
        text += f" × {conditions.processes}"
    text += f", {conditions.precision}"
    if conditions.kernels:
        text += f", {describe_kernels()}"
    return text


def _why_this_precision(attempt: Attempt) -> str | None:
    is_chosen = attempt.setup.config.trainer.precision is None and attempt.conditions.precision != "32-true"
    if not is_chosen or attempt.first_step or attempt.setup.config.trainer.plugins:
        return None
    return (
        f"{attempt.conditions.precision}, the fastest safe one on this card. --trainer.precision sets another"
    )


def _advice_on_speed(conditions: Conditions, arch: Architecture) -> str | None:
    if conditions.device != "cpu":
        return None
    has_bfloat16_kernels = conditions.kernels not in (None, "torch") and multiplies_in(torch.bfloat16)
    return precision_advice(conditions.precision, arch.d_model, has_bfloat16_kernels)
