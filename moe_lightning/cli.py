"""Picks the verb. This is the only place that turns errors into messages."""

import logging
import os
import sys
from importlib import import_module

from moe_lightning import __version__, signals
from moe_lightning.commands.output import escape_unprintable
from moe_lightning.devices.out_of_memory import explained_out_of_memory
from moe_lightning.errors import NOTES, UserError, describe_os_error
from moe_lightning.quiet import hush_libraries
from moe_lightning.startup import first_imports

VERBS = {
    "fit": "train a model, or continue a run: fit --config quickstart",
    "validate": "loss, perplexity and bits per byte of a run",
    "generate": "sample text from a run",
    "describe": "parameters, FLOPs and memory of a config, without building it",
    "prepare": "read and tokenise a corpus, and say what is in it",
    "runs": "list runs: their state, what differs between them, and their losses",
    "compare": "does MoE beat dense on this data and this hardware?",
    "forecast": "dense or MoE, and how large, for a budget that you cannot try",
    "analyze": "what the experts learned, and whether routing is healthy",
    "bench": "speed and memory beside the dense twin and transformers",
    "export": "write a run as a transformers model",
    "import": "turn a transformers model into a run",
    "upcycle": "turn a dense run into a Mixture of Experts",
    "prune": "keep the best experts of each layer",
    "evaluate": "score a run on lm-evaluation-harness's tasks",
}
LESS_MEMORY = {
    "validate": "Lower --data.batch_size, or on a GPU pass --device=cpu",
    "generate": "Lower --num_samples or --max_new_tokens, or on a GPU pass --device=cpu",
    "analyze": "Use a machine with more, or on a GPU pass --device=cpu",
}


def usage() -> str:
    verbs = "\n".join(f"  {verb:<10}{summary}" for verb, summary in VERBS.items())
    return (
        f"usage: moe-lightning VERB [options]\n\n{verbs}\n\nmoe-lightning VERB --help lists a verb's options."
    )


def run(argv: list[str]) -> None:
    if not argv or argv[0] in ("-h", "--help"):
        print(usage())
    elif argv[0] == "--version":
        print(__version__)
    elif argv[0] not in VERBS:
        raise UserError(f"there is no verb {argv[0]!r}. Choose from: {', '.join(VERBS)}")
    else:
        module = "import_" if argv[0] == "import" else argv[0]
        with explained_out_of_memory(LESS_MEMORY.get(argv[0], "Use a machine with more")):
            # An exception in the middle of torch's import can abort the process.
            with signals.deferred(0), first_imports():
                command = import_module(f"moe_lightning.commands.{module}")
            command.main(argv[1:])


def answer_or_run(argv: list[str]) -> None:
    if argv and argv[0] in VERBS:
        # It is imported here, where a signal already ends the command without a traceback.
        from moe_lightning.commands.early_answers import answer_early

        if answer_early(argv[0], argv[1:]):
            return
    run(argv)


def show_notes() -> None:
    """They go to standard error, which leaves standard output to the result."""
    NOTES.handlers = [logging.StreamHandler()]
    NOTES.setLevel(logging.INFO)
    NOTES.propagate = False


@signals.ending_on_signal()
def main(argv: list[str] | None = None) -> None:
    hush_libraries()
    show_notes()
    escape_unprintable()
    try:
        answer_or_run(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        if os.environ.get("MOE_LIGHTNING_DEBUG"):
            raise
        if isinstance(error, OSError):
            print(f"error: {describe_os_error(error)}", file=sys.stderr)
            sys.exit(1)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
