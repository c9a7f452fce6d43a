"""Write a run as safetensors, a config and a tokenizer that transformers loads with no custom code."""

from moe_lightning.commands.output import print_fields
from moe_lightning.commands.parsing import verb_parser
from moe_lightning.convert.exporting import export_run
from moe_lightning.extras import import_transformers


def main(argv: list[str]) -> None:
    parser = verb_parser("export", __doc__)
    parser.add_argument("run", metavar="RUN", help="A run folder or a checkpoint.")
    parser.add_argument("folder", metavar="DIR", help="The folder to write: new, or empty.")
    args = parser.parse_args(argv)
    import_transformers().logging.disable_progress_bar()
    exported = export_run(args.run, args.folder)
    print_fields(
        {
            "folder": args.folder,
            "class": type(exported.model).__name__,
            "total_parameters": exported.model.num_parameters(),
            "largest_logit_difference": f"{exported.logit_difference:.1e}",
        }
    )
