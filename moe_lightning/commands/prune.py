"""Keep each layer's best experts, chosen on a source's training part and judged on the rest."""

from dataclasses import asdict

from moe_lightning.commands.output import print_fields, print_json
from moe_lightning.commands.parsing import Parser, parse_with_data_flags, verb_parser
from moe_lightning.commands.progress import with_progress
from moe_lightning.convert.prune_run import LONGEST_WINDOW, PruneSettings, prune_run
from moe_lightning.convert.pruning import Score


def make_parser() -> Parser:
    parser = verb_parser("prune", __doc__, json=True, allow=True)
    parser.add_argument("run", metavar="RUN", help="A run folder or a checkpoint.")
    parser.add_argument("new", metavar="NEW", help="The run folder to write: new, or empty.")
    parser.add_argument("--keep", type=int, required=True, help="How many experts to keep in each layer.")
    parser.add_argument(
        "--score",
        type=Score,
        default=PruneSettings.score,
        help="What ranks the experts. weighted_norm sums, over an expert's tokens, its weight times the norm "
        "of its output. reap is the mean of that, and tokens is their number.",
    )
    parser.add_argument(
        "--tokens", type=int, default=PruneSettings.tokens, help="How many tokens the experts are scored on."
    )
    parser.add_argument(
        "--context_length",
        type=int,
        help=f"The length of the windows that the model reads. By default the run's, up to {LONGEST_WINDOW}.",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=PruneSettings.seed,
        help="The seed that chooses the tokens for scoring, and the experts under --score=random.",
    )
    parser.add_argument(
        "--device", default=PruneSettings.device, help="Where the model runs. auto takes a GPU, if any."
    )
    return parser


def main(argv: list[str]) -> None:
    args, data_flags = parse_with_data_flags(make_parser(), argv)
    settings = PruneSettings(
        keep=args.keep,
        score=args.score,
        tokens=args.tokens,
        context_length=args.context_length,
        seed=args.seed,
        device=args.device,
    )
    fields = asdict(prune_run(args.run, args.new, settings, data_flags, with_progress, args.allow))
    if args.json:
        print_json(fields)
    else:
        del fields["kept"]  # too long for a line
        print_fields(fields)
