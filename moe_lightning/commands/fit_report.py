"""What `fit` says before and after training."""

import os
import shlex
import sys
import textwrap
import warnings
from pathlib import Path
from typing import Any

from moe_lightning.commands.output import print_fields, printable
from moe_lightning.commands.settings import Settings
from moe_lightning.data.tokenizers import Tokenizer
from moe_lightning.errors import SetupWarning
from moe_lightning.kernels.native.library import describe_kernels
from moe_lightning.model.accounting import twin_mismatch
from moe_lightning.model.architecture import Architecture
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.loading import has_own_router
from moe_lightning.training.summary import overfits

BLOCKS = "▁▂▃▄▅▆▇█"


def short(path: str | Path) -> str:
    """A path to paste into the shell, relative where it lies below the working folder."""
    path = Path(path).absolute()
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def program(name: str) -> str:
    """How to call a program of this environment, whether or not it is activated."""
    folder = Path(sys.executable).parent
    return name if str(folder) in os.environ.get("PATH", "").split(os.pathsep) else short(folder / name)


def command(verb: str) -> str:
    return f"{program(Path(sys.executable).name)} -m moe_lightning {verb}"


def print_plan(
    settings: Settings,
    facts: dict[str, Any],
    folder: RunFolder,
    tokens_per_step: int,
    step: int,
    changes: list[str],
) -> None:
    arch, steps = settings.arch, settings.values["trainer"]["max_steps"]
    kind = f"{arch.moe.num_experts} experts, top {arch.moe.top_k}" if arch.moe else "dense"
    tokens, corpus = steps * tokens_per_step, facts["corpus_tokens"]
    passes = f"{tokens / corpus:.2g} passes over the data's {corpus:,}" if corpus else "streamed"
    processes = f" × {facts['processes']}" if facts["processes"] > 1 else ""
    kernels = f", {describe_kernels()}" if facts["kernels"] else ""
    init_from = None if step else settings.values["init_from"]
    shape = f"depth {arch.n_layers}, width {arch.d_model}"
    print_fields(
        {
            "model": f"{kind}; {shape}; vocabulary {arch.vocab_size:,}",
            "parameters": f"{facts['total_parameters']:,} total, {facts['active_parameters']:,} active",
            "starts from": init_from and short(init_from),
            "data": printable(", ".join(settings.datamodule.val_names)),
            "tokens": f"{tokens:,} in {steps:,} steps; {passes}",
            "back end": f"{facts['backend']} on {facts['device']}{processes}, {facts['precision']}{kernels}",
            "run folder": short(folder.path),
            "continuing": f"from step {step}" if step else None,
            "changed": "; ".join(changes) or None,
        }
    )
    print(flush=True)
    if settings.derived_twin is not None:
        mismatch = twin_mismatch(
            Architecture.from_dict({**settings.derived_twin, "vocab_size": arch.vocab_size})
        )
        if mismatch:
            warnings.warn(mismatch, SetupWarning, stacklevel=1)


def usage_lines(usage: list[list[float]], layers: list[int]) -> list[str]:
    """Percentages while they fit on a line, and beyond that a bar for each expert."""
    lines = []
    for layer, shares in zip(layers, usage, strict=True):
        if len(shares) <= 16:
            cells = " ".join(f"{share:4.0%}" for share in shares)
        else:
            cells = "".join(
                BLOCKS[min(7, int(4 * share * len(shares)))] if share else "·" for share in shares
            )
            cells += f"  {min(shares):.1%} to {max(shares):.1%}"
        lines.append(f"  layer {layer:<2} {cells}")
    return lines


def print_overfitting(summary: dict[str, Any], folder: RunFolder) -> None:
    best = min(summary["history"], key=lambda entry: entry["val_loss"])
    if overfits(summary["val_loss"], best["val_loss"]):
        print(
            f"  It was {best['val_loss']:.4f} at step {best['step']:,}, so the run overfits or is unstable. "
            "Try more text or fewer steps."
        )
        if folder.best.exists():
            print(f"  For those weights, name {short(folder.best)} in place of the run folder.")


def print_results(folder: RunFolder, arch: Architecture, tokenizer: Tokenizer) -> None:
    summary = folder.read_summary()
    print(f"\ntrained {summary['train_seconds']:.1f} s at {summary['tokens_per_second']:,.0f} tokens/s")
    if summary["val_loss"] is not None:
        print(
            f"validation loss {summary['val_loss']:.4f} nats per token, "
            f"{summary['val_bits_per_byte']:.4f} bits per byte"
        )
        for source, loss in summary.get("val_loss_by_source", {}).items():
            print(f"  {loss:.4f} on {printable(source)}")
        print_overfitting(summary, folder)
    if "expert_usage" in summary:
        print(
            f"\nexpert usage (maximum violation {summary['max_violation']:.2f}, "
            f"{summary['dead_experts']} dead)"
        )
        print("\n".join(usage_lines(summary["expert_usage"], arch.moe_layers)))
    sample = printable(summary["sample"] or "")
    if sample:
        print("\nsample\n" + textwrap.indent(sample, "  | ", lambda _: True))
    words = [word for word in (summary["sample"] or "").split() if word.isalpha()]
    prompt = shlex.quote(
        max(words, key=len) if words else printable(tokenizer.decode([tokenizer.vocab_size // 2]))
    )
    allow = f" --allow {arch.moe.router.class_path}" if arch.moe and has_own_router(arch) else ""
    print(f"\nnext\n  {program('tensorboard')} --logdir {short(folder.path)}")
    print(f"  {command('generate')} {short(folder.path)} --prompt {prompt}{allow}")
    if arch.moe is not None:
        print(f"  {command('analyze')} {short(folder.path)}{allow}")


def print_finished(folder: RunFolder) -> None:
    summary = folder.read_summary()
    loss = "" if summary["val_loss"] is None else f", validation loss {summary['val_loss']:.4f}"
    print(f"{short(folder.path)} has finished: {summary['steps']:,} steps{loss}. Nothing was changed.")
    print("To train further raise --trainer.max_steps; to train again use a new --run_dir.")


def print_interruption(step: int, run_dir: str) -> None:
    print(f"\nStopped, with a checkpoint at step {step}. To continue:", file=sys.stderr)
    print(f"  {command('fit')} --config {short(Path(run_dir) / 'config.yaml')}", file=sys.stderr, flush=True)
