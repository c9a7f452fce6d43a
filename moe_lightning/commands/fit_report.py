"""What `fit` says before and after training."""

import math
import shlex
import statistics
import sys
import textwrap
from dataclasses import replace
from typing import Any

import torch

from moe_lightning.analysis.health import UNCHECKED
from moe_lightning.balancers import BUILT_IN_BALANCERS
from moe_lightning.commands.output import print_fields, printable
from moe_lightning.commands.shell import CHAT_FLAGS, command, program, short
from moe_lightning.config.run_config import RunConfig
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.devices.processors import precision_advice
from moe_lightning.errors import warn
from moe_lightning.kernels.native.library import describe_kernels, multiplies_in
from moe_lightning.model.accounting import measure, twin_mismatch
from moe_lightning.model.architecture import Architecture
from moe_lightning.report.numbers import format_ratio
from moe_lightning.runs.checkpoint.format import OUT_OF_TIME, better_than_last
from moe_lightning.runs.folder import RunFolder
from moe_lightning.signals import Interrupted
from moe_lightning.training.fitting.attempt import Attempt
from moe_lightning.training.monitor.speed import how_to_fill
from moe_lightning.training.summary import Conditions

# A bar for an idle expert, and then one for each quarter of an even share.
BARS = "·▁▂▃▄▅▆▇█"
ASCII_BARS = ".12345678"
MOST_PERCENTAGES = 16  # that fit on a line


class FitReport:
    def starting(self, attempt: Attempt) -> None:
        print_fields(_plan(attempt))
        print(flush=True)
        twin_of = attempt.setup.twin_of
        if twin_of is not None:
            mismatch = twin_mismatch(replace(twin_of, vocab_size=attempt.module.arch.vocab_size))
            if mismatch:
                warn(mismatch)

    def trained(self, attempt: Attempt, summary: dict[str, Any]) -> None:
        _print_speed(summary, attempt.first_step)
        for method, reason in summary["bypassed_fast_paths"].items():
            print(f"  {method} ran without its fast path: {reason}")
        if summary["stopped"]:
            print(
                f"stopped at step {summary['steps']:,} of {attempt.trainer.max_steps:,}: {summary['stopped']}"
            )
        if summary["stopped"] == OUT_OF_TIME:
            print(
                "  So its schedule was cut. A whole schedule of as many steps does better.\n"
                "  To train for a time, give --budget in place of max_time and max_steps."
            )
        _print_changed_size(summary, attempt.module.arch)
        if summary["val_loss"] is not None:
            _print_losses(summary, attempt.folder)
        if summary["causality_unchecked"]:
            print(f"  But {UNCHECKED}.")
        if "expert_usage" in summary:
            _print_usage(summary, attempt.module.arch)
        if summary["sample"]:
            print("\nsample\n" + textwrap.indent(printable(summary["sample"]), "  | ", lambda _: True))
        if attempt.folder is not None:
            _print_next_commands(summary, attempt.folder, attempt)

    def already_finished(self, attempt: Attempt, summary: dict[str, Any]) -> None:
        assert attempt.folder is not None
        result = f"{summary['steps']:,} steps"
        if summary["val_loss"] is not None:
            result += f", validation loss {summary['val_loss']:.4f}"
        print(f"{short(attempt.folder.path)} has finished: {result}. Nothing was changed.")
        if summary["causality_unchecked"]:
            print(f"But {UNCHECKED}.")
        further = "raise --trainer.max_steps"
        if summary["stopped"]:
            print(f"It stopped early: {summary['stopped']}")
            further = "change trainer.callbacks"
        print(f"To train further {further}; to train again use a new --run_dir.")

    def interrupted(self, attempt: Attempt, stop: Interrupted) -> None:
        if attempt.folder is None or attempt.trainer.state.finished:
            message = "after training had ended."
        else:
            again = f"{command('fit')} --config {short(attempt.folder.config)}"
            message = f"with a checkpoint at step {stop.step}. To continue:\n  {again}"
        print(f"\nStopped by {stop.name}, {message}", file=sys.stderr, flush=True)


def _plan(attempt: Attempt) -> dict[str, str | None]:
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
        "validation": _validation(attempt.conditions.validated_on, attempt.conditions.val_left_out),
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


def _validation(validated_on: str | None, left_out: float | None) -> str | None:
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


def _print_speed(summary: dict[str, Any], first_step: int) -> None:
    print(f"\ntrained {summary['train_seconds']:.1f} s at {summary['tokens_per_second']:,.0f} tokens/s")
    gigaflops = summary["flops_per_second"] / 1e9
    since = f", since step {first_step:,}" if first_step else ""  # the line above is over all attempts
    print(f"  {gigaflops:,.1f} GFLOP/s, {summary['utilization']:.1%} of the device's matrix rate{since}")
    if summary["launch_bound"]:
        print(f"  Launching kernels sets the time of steps this small. {how_to_fill(summary)}.")


def _print_changed_size(summary: dict[str, Any], arch: Architecture) -> None:
    """The plan was printed before the model existed, and a module of the user's may have changed it."""
    if summary["total_parameters"] == measure(arch).total_parameters:
        return
    total = summary["total_parameters"]
    active = summary["active_parameters"]
    print(f"as your code changed it, the model has {total:,} total, {active:,} active parameters")
    for sentence in summary.get("uncounted", []):
        print(f"  {sentence}")


def _print_losses(summary: dict[str, Any], folder: RunFolder | None) -> None:
    line = f"validation loss {summary['val_loss']:.4f} nats per token"
    if summary["val_bits_per_byte"] is not None:
        line += f", {summary['val_bits_per_byte']:.4f} bits per byte"
    print(line)
    if validation := _validation(summary["validated_on"], summary["val_left_out"]):
        print(f"  on {validation}")
    if summary["val_loss_before"] is not None:
        print(f"  {summary['val_loss_before']:.4f} before tuning")
    for source, loss in summary.get("val_loss_by_source", {}).items():
        print(f"  {loss:.4f} on {printable(source)}")
    best = better_than_last(summary["history"])
    if best is None:
        return
    print(
        f"  It was {best['val_loss']:.4f} at step {best['step']:,}, so the run overfits or is unstable. "
        "Try more text or fewer steps."
    )
    if folder is not None and folder.best.exists():
        print(f"  Those weights are in {short(folder.best)}, which the commands below take.")


def _print_usage(summary: dict[str, Any], arch: Architecture) -> None:
    assert arch.moe is not None
    print(
        f"\nexpert usage (maximum violation {summary['max_violation']:.2f}, {summary['dead_experts']} dead)"
    )
    for layer, shares in zip(arch.moe_layers, summary["expert_usage"], strict=True):
        print(f"  layer {layer:<2} {_usage_of_layer(shares)}")
    mean = summary["experts_per_token"]
    if not math.isclose(mean, statistics.fmean(moe.top_k for moe in arch.moe_settings)):
        print(f"  {mean:.2f} experts per token, so {summary['active_parameters']:,} active parameters")


def _usage_of_layer(shares: list[float]) -> str:
    """Percentages while they fit on a line, and beyond that a bar for each expert."""
    if len(shares) <= MOST_PERCENTAGES:
        return " ".join(f"{share:4.0%}" for share in shares)
    is_unicode = (sys.stdout.encoding or "utf").lower().startswith("utf")
    bars = BARS if is_unicode else ASCII_BARS
    cells = ""
    for share in shares:
        quarters = int(4 * share * len(shares))
        cells += bars[min(8, 1 + quarters)] if share > 0 else bars[0]
    return f"{cells}  {min(shares):.1%} to {max(shares):.1%}"


def _first_word(tokenizer: Tokenizer) -> str:
    """The first token that is made of letters or digits. Many others are only part of a character."""
    texts = (tokenizer.decode([token]) for token in range(tokenizer.vocab_size))
    return next((text for text in texts if text.isalnum()), printable(tokenizer.decode([0])))


def _classes_to_allow(config: RunConfig) -> list[str]:
    """A module of the user's may have changed the model. Building it again imports its balancers too."""
    names = list(config.arch.own_classes)
    if config.module_class is not None and not config.module_class.class_path.startswith("__main__."):
        balancers = [spec["class_path"] for spec in config.model.balancers.values() if spec]
        names.append(config.module_class.class_path)
        names += [name for name in balancers if name not in BUILT_IN_BALANCERS]
    return names


def _print_next_commands(summary: dict[str, Any], folder: RunFolder, attempt: Attempt) -> None:
    module = attempt.module
    has_chats = any(each.is_chat for each in getattr(attempt.setup.datamodule, "previews", []))
    print("\nnext")
    if summary["stopped"] == OUT_OF_TIME:
        print(f"  {command('fit')} --config {short(folder.config)}  # to continue")
    print(f"  {program('tensorboard')} --logdir {short(folder.path)}")
    tokenizer = module.tokenizer
    if tokenizer is None:
        return
    words = [word for word in (summary["sample"] or "").split() if word.isalpha()]
    prompt = max(words, key=len) if words else _first_word(tokenizer)
    moe = module.arch.moe
    allow = "".join(f" --allow {class_path}" for class_path in _classes_to_allow(attempt.record.config))
    has_better = better_than_last(summary["history"]) is not None and folder.best.exists()
    weights = short(folder.best if has_better else folder.path)
    flags = f"--prompt {shlex.quote(prompt)}"
    if has_chats and tokenizer.chat_template is not None:
        flags = CHAT_FLAGS
    elif has_chats:  # a character model may not know the letters of a question of ours
        flags = f"--chat {flags}"
    print(f"  {command('generate')} {weights} {flags}{allow}")
    if moe is not None:
        print(f"  {command('analyze')} {weights}{allow}")
