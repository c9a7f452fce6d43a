"""Loss, perplexity and bits per byte of a run, on its own validation set or on all of --data.source."""

from typing import Any

from moe_lightning.analysis.health import UNCHECKED
from moe_lightning.commands.output import print_fields, print_json
from moe_lightning.commands.parsing import parse_with_data_flags, verb_parser
from moe_lightning.inference.validation import validate_run

NOT_A_LINE = (
    "checkpoint",
    "val_loss_by_source",
    "expert_usage",
    "experts_per_token_by_layer",
    "causality_unchecked",
)


def main(argv: list[str]) -> None:
    parser = verb_parser("validate", __doc__, json=True, allow=True)
    parser.add_argument("run", help="A run folder or a checkpoint.")
    parser.add_argument("--device", default="auto", help="Where the model runs. auto takes a GPU, if any.")
    args, data_flags = parse_with_data_flags(parser, argv)
    figures = validate_run(args.run, data_flags, args.allow, args.device)
    if args.json:
        print_json(figures)
    else:
        print_figures(figures)


def print_figures(figures: dict[str, Any]) -> None:
    fields = {name: value for name, value in figures.items() if name not in NOT_A_LINE}
    share = figures["share_trained_on"]
    fields["share_trained_on"] = "not known" if share is None else f"{share:.1%} of the scored text"
    fields["val_left_out"] = f"{figures['val_left_out']:.1%}" if figures["val_left_out"] else None
    fields["unknown_characters"] = figures["unknown_characters"] or None
    if figures.get("causality_unchecked"):
        fields["warning"] = UNCHECKED
    for source, loss in figures.get("val_loss_by_source", {}).items():
        fields[f"val loss on {source}"] = loss
    print_fields(fields)
