"""Turn a transformers model into a run: Llama, Qwen3, Granite, Mixtral, OLMoE, Qwen3-MoE or GLM-4-MoE."""

from moe_lightning.commands.output import print_fields
from moe_lightning.commands.parsing import verb_parser
from moe_lightning.commands.shell import CHAT_FLAGS, command, short
from moe_lightning.convert.agreement import Conversion
from moe_lightning.convert.importing import import_run
from moe_lightning.extras import import_transformers
from moe_lightning.model.accounting import measure
from moe_lightning.runs.folder import RunFolder

CHAT_WINDOW = 1024  # most chats fit into this many tokens


def main(argv: list[str]) -> None:
    parser = verb_parser("import", __doc__)
    parser.add_argument("source", metavar="DIR", help="A folder that save_pretrained wrote, or a Hub name.")
    parser.add_argument("run", metavar="RUN", help="The run folder to write: new, or empty.")
    parser.add_argument(
        "--tokenizer", help="A tokenizer.json, a folder, a Hub name, or byte. By default the model's own."
    )
    parser.add_argument(
        "--context_length",
        type=int,
        help="The window in which validate and prune read text. By default the model's own limit.",
    )
    args = parser.parse_args(argv)
    import_transformers().logging.disable_progress_bar()
    conversion = import_run(args.source, args.run, args.tokenizer, args.context_length)
    is_from_transformers = bool(conversion.tokenizer and conversion.tokenizer.get("options"))
    print_new_run(args.run, conversion, ids_were_compared=is_from_transformers)


def print_new_run(run: str, conversion: Conversion, ids_were_compared: bool = False) -> None:
    size = measure(conversion.model.arch)
    tokenizer = conversion.tokenizer or {}
    is_chat_model = bool(tokenizer.get("chat_template"))
    generate = f"{command('generate')} {short(run)}"
    print_fields(
        {
            "run": run,
            "total_parameters": size.total_parameters,
            "active_parameters": size.active_parameters,
            "largest_logit_difference": f"{conversion.logit_difference:.1e}",
            "token_ids": "the same as transformers gives" if ids_were_compared else None,
            "to_try_it": f"{generate} {CHAT_FLAGS}" if is_chat_model else generate,
            "to_train_it": _fit_command(run, conversion.model.arch.context_length, is_chat_model),
        }
    )


def _fit_command(run: str, context_length: int, is_chat_model: bool) -> str:
    fit = f"{command('fit')} --config {short(RunFolder(run).config)}"
    if RunFolder(run).read_record().has_readable_data:
        return fit
    if not is_chat_model:
        return f"{fit} --data.source my.txt"
    window = min(CHAT_WINDOW, context_length)
    return f"{fit} --data.source chats.jsonl --model.arch.context_length {window} --data.batch_size 1"
