"""Turn a transformers model into a run: Llama, Qwen3, Granite, Mixtral, OLMoE, Qwen3-MoE or GLM-4-MoE."""

from moe_lightning.commands.output import print_fields
from moe_lightning.commands.parsing import verb_parser
from moe_lightning.commands.shell import command, short
from moe_lightning.convert.agreement import Conversion
from moe_lightning.convert.importing import import_run
from moe_lightning.model.accounting import measure
from moe_lightning.pretrained.extra import import_transformers
from moe_lightning.runs.folder import RunFolder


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
        help="The longest sequence that the run reads. By default the model's max_position_embeddings.",
    )
    args = parser.parse_args(argv)
    import_transformers().logging.disable_progress_bar()
    conversion = import_run(args.source, args.run, args.tokenizer, args.context_length)
    print_new_run(args.run, conversion)


def print_new_run(run: str, conversion: Conversion) -> None:
    size = measure(conversion.model.arch)
    print_fields(
        {
            "run": run,
            "total_parameters": size.total_parameters,
            "active_parameters": size.active_parameters,
            "largest_logit_difference": f"{conversion.logit_difference:.1e}",
            "to_train_it": f"{command('fit')} --config {short(RunFolder(run).config)}",
        }
    )
