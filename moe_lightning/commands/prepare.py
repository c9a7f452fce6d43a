"""Read and tokenise a corpus into the cache, and say what is in it."""

from dataclasses import asdict

from moe_lightning.commands.output import print_fields, print_json
from moe_lightning.commands.parsing import verb_parser
from moe_lightning.data.settings import DataSettings
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.runs.preparing import PreparedCorpus, prepare
from moe_lightning.runs.quickstart import with_quickstart


def main(argv: list[str]) -> None:
    parser = verb_parser("prepare", __doc__, json=True)
    config_help = "Take the data settings of this config. With none they are the quickstart's, as in fit."
    parser.add_argument("-c", "--config", action="append", default=[], help=config_help)
    parser.add_class_arguments(DataSettings, "data")
    parser.add_argument("--init_from", help="Use this run's tokenizer, as fit would.")
    arguments = read_arguments(argv, ["data", "init_from"])
    args = parser.parse_args(arguments.rest)
    corpus = prepare(with_quickstart(arguments))
    if args.json:
        print_json(asdict(corpus))
    else:
        print_corpus(corpus)


def print_corpus(corpus: PreparedCorpus) -> None:
    totals = asdict(corpus) | _dropped(corpus.dropped_by_template)
    del totals["sources"]
    if len(corpus.sources) == 1:
        (source,) = corpus.sources
        details = {"read_as": source.read_as, "begins": repr(source.begins), "store": source.store}
        print_fields(totals | details)
        return
    for source in corpus.sources:
        fields = asdict(source) | {"begins": repr(source.begins)} | _dropped(source.dropped_by_template)
        del fields["fields"]
        print_fields(fields)
        print()
    print_fields({"source": "the whole mix", **totals})


def _dropped(share: float) -> dict[str, str | None]:
    return {"dropped_by_template": f"{share:.1%} of the text" if share else None}
