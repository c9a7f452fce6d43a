"""Read and tokenise a corpus into the cache, and say what is in it."""

from typing import Any

from moe_lightning.commands.output import print_fields, print_json
from moe_lightning.commands.parsing import verb_parser
from moe_lightning.config.arguments import Arguments
from moe_lightning.config.parser import check_section
from moe_lightning.data.previews import Preview
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.store.corpus import StoredCorpus, StoredSource, open_corpus
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError
from moe_lightning.runs.command_line import read_arguments


def main(argv: list[str]) -> None:
    parser = verb_parser("prepare", __doc__, json=True)
    parser.add_argument(
        "-c", "--config", action="append", default=[], help="Take the data settings of this config."
    )
    parser.add_class_arguments(DataSettings, "data")
    parser.add_argument("--init_from", help="Use this run's tokenizer, as fit would.")
    arguments = read_arguments(argv, ["data", "init_from"])
    args = parser.parse_args(arguments.rest)
    given = arguments.combined().get("data") or {}
    if "class_path" in given:
        raise UserError(f"prepare reads data.source, and {given['class_path']} reads its own data. Run fit")
    settings = DataSettings(**check_section(DataSettings, "data", given))
    if settings.stream:
        raise UserError(
            "data.stream stores nothing, so there is nothing to prepare. Run fit, or set it to false"
        )
    result = report(open_corpus(settings, _tokenizer_of_init_from(arguments, settings)))
    if args.json:
        print_json(result)
        return
    sources = result.pop("sources")
    for source in sources:
        del source["fields"]
        source["begins"] = repr(source["begins"])
    if len(sources) == 1:
        print_fields(result | {name: sources[0][name] for name in ("read_as", "begins", "store")})
        return
    for source in sources:
        print_fields(source)
        print()
    print_fields({"source": "the whole mix", **result})


def _tokenizer_of_init_from(arguments: Arguments, settings: DataSettings) -> Tokenizer | None:
    if arguments.combined().get("init_from") is None:
        return None
    from moe_lightning.runs.start import open_start, tokenizer_of_start  # only a checkpoint needs torch

    return tokenizer_of_start(open_start(arguments), arguments, settings)


def report(corpus: StoredCorpus) -> dict[str, Any]:
    sources = list(map(_describe, corpus.sources, corpus.previews))
    counted = (
        "documents",
        "empty_documents",
        "characters",
        "tokens",
        "scored_tokens",
        "train_tokens",
        "held_out_tokens",
    )
    totals = {name: sum(source[name] for source in sources) for name in counted}
    return {
        **totals,
        "val_overlap": corpus.val_overlap,
        "vocab_size": corpus.tokenizer.vocab_size,
        "data_sha256": corpus.data_sha256,
        "sources": sources,
    }


def _describe(source: StoredSource, preview: Preview) -> dict[str, Any]:
    counts = source.store.counts
    return {
        "source": source.name,
        "share": float(source.share),
        "documents": counts.documents,
        "empty_documents": counts.empty_documents,
        "characters": counts.characters,
        "tokens": len(source.store.tokens),
        "scored_tokens": len(source.store.tokens) - source.store.unscored,
        "train_tokens": len(source.train),
        "held_out_tokens": len(source.validation),
        "data_sha256": counts.data_sha256,
        "read_as": preview.read_as,
        "fields": list(preview.fields),
        "begins": preview.start,
        "store": str(source.store.tokens.path.parent),
    }
