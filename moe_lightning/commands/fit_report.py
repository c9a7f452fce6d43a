"""What `fit` says as an attempt starts and ends."""

import math
import re
import shlex
import statistics
import sys
import textwrap
from dataclasses import replace
from typing import Any

from moe_lightning.analysis.health import UNCHECKED
from moe_lightning.balancers import BUILT_IN_BALANCERS
from moe_lightning.commands.fit_plan import describe_plan, describe_validation
from moe_lightning.commands.output import print_fields, printable
from moe_lightning.commands.shell import CHAT_FLAGS, command, program, short
from moe_lightning.config.run_config import RunConfig
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import warn
from moe_lightning.model.accounting import measure, twin_mismatch
from moe_lightning.model.architecture import Architecture
from moe_lightning.runs.checkpoint.format import better_than_last
from moe_lightning.runs.folder import OUT_OF_TIME, RunFolder
from moe_lightning.signals import Interrupted
from moe_lightning.training.fitting.attempt import Attempt
from moe_lightning.training.monitor.speed import how_to_fill

# A bar for an idle expert, and then one for each quarter of an even share.
BARS = "·▁▂▃▄▅▆▇█"
ASCII_BARS = ".12345678"
PHRASE = re.compile(r"[^\W\d_]{2,}(?: [^\W\d_]+){1,3}")  # two to four words
MOST_PERCENTAGES = 16  # that fit on a line


class FitReport:
    def starting(self, attempt: Attempt) -> None:
        print_fields(describe_plan(attempt))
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
    if validation := describe_validation(summary["validated_on"], summary["val_left_out"]):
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
    previews = getattr(attempt.setup.datamodule, "previews", [])
    has_chats = any(each.is_chat for each in previews)
    print("\nnext")
    if summary["stopped"] == OUT_OF_TIME:
        print(f"  {command('fit')} --config {short(folder.config)}  # to continue")
    print(f"  {program('tensorboard')} --logdir {short(folder.path)}")
    tokenizer = module.tokenizer
    if tokenizer is None:
        return
    # The sample comes last, since only its first few tokens are real text.
    texts = [each.start for each in previews if not each.is_chat] + [summary["sample"] or ""]
    phrase = PHRASE.search("\n".join(texts))
    prompt = phrase[0] if phrase else _first_word(tokenizer)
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
