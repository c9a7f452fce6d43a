"""What a model's experts learned, whether its routing is healthy, and what that routing is worth."""

from pathlib import Path
from typing import Any, NamedTuple

from jsonargparse import Namespace

from moe_lightning.analysis import interventions, page, report, statistics
from moe_lightning.analysis.health import ENOUGH_ASSIGNMENTS
from moe_lightning.analysis.recording import record
from moe_lightning.analysis.routed_model import RoutedModel
from moe_lightning.analysis.spelling import Speller
from moe_lightning.analysis.windows import Windows, evenly
from moe_lightning.commands.analyze_subjects import CONTEXT_LENGTH, Subject, open_subject
from moe_lightning.commands.output import print_fields, print_json, printable
from moe_lightning.commands.parsing import verb_parser
from moe_lightning.commands.progress import with_progress
from moe_lightning.commands.run_data import parse_with_data_flags
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.tokenize.marks import ids_of
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError, require
from moe_lightning.kernels.allocator import keep_freed_memory

MAX_TOKENS = 2**20  # every route is held in memory
MAX_TEXT_TOKENS = 4096  # every route is in the page
SAMPLES, SAMPLE_TOKENS = 8, 256
SHARED_BY_KNOCKOUTS = 2**17  # tokens
LARGE_MODEL = 500_000_000  # parameters


class Effort(NamedTuple):
    """Default numbers of tokens. None: no limit."""

    named_sources: int | None
    interventions: int | None
    least_for_a_knockout: int
    knockout_budget: int | None


FOR_SMALL, FOR_LARGE = Effort(DataSettings.val_tokens, None, 1, None), Effort(12_288, 1_536, 1_536, 36_864)


def parse(argv: list[str]) -> tuple[Namespace, dict[str, Any]]:
    parser = verb_parser("analyze", __doc__, json=True, allow=True)
    add = parser.add_argument
    add("run", metavar="MODEL", help="A run folder, a checkpoint, or a transformers folder or Hub name.")
    add("--text", action="append", default=[], help="A text to colour by expert. Repeat for several.")
    add("--sources", nargs="+", metavar="SOURCE", help="Domains to compare, in place of the validation data.")
    add("--output", help="The page; the JSON goes beside it. Null: RUN/analysis.html, or analysis-NAME.html.")
    add("--context_length", type=int, help=f"Of a window. Null: as trained here, or else {CONTEXT_LENGTH}.")
    for flag, meaning in {
        "intervention_tokens": "Tokens that score each intervention. Null: all, or few for a large model.",
        "knockout_tokens": "Tokens that score each knock-out. 0: none. Null: a share of a fixed sum.",
        "knockout_budget": "The most tokens over all knock-outs. Null: a limit only for a large model.",
    }.items():
        add(f"--{flag}", type=int, help=meaning)
    add("--seed", type=int, default=0, help="Of the random and the shuffled routes.")
    add("--device", default="auto", help="Where the model runs.")
    add(
        "--precision",
        default="auto",
        choices=["auto", "float32", "bfloat16", "float16"],
        help="Of a transformers model. auto: as stored, or float32 where that is faster.",
    )
    add("--tokenizer", help="For a transformers model, as for import. Null: its own.")
    args, data_flags = parse_with_data_flags(parser, argv)
    require((args.knockout_tokens or 0) >= 0, "--knockout_tokens must be 0 or more")
    for flag in ("intervention_tokens", "knockout_budget"):
        require(args[flag] is None or args[flag] >= 1, f"--{flag} must be 1 or more")
    return args, data_flags


def main(argv: list[str]) -> None:
    args, data_flags = parse(argv)
    subject = open_subject(args)
    output = Path(args.output).expanduser() if args.output else subject.default_output()
    page.check_destination(output)
    texts = [(f"text {n}", encode_text(subject.tokenizer, text)) for n, text in enumerate(args.text, start=1)]
    effort = FOR_LARGE if subject.parameters > LARGE_MODEL else FOR_SMALL
    data = open_data(subject, data_flags, args.sources, effort)
    model = subject.load()
    keep_freed_memory()

    windows, speller = spread(data), Speller(subject.tokenizer)
    few = spread(data, args.intervention_tokens or of_each_source(data, effort.interventions))
    knockouts = plan_knockouts(args, model, data, effort)
    learned = record(model, windows, with_progress)
    base = learned if few.tokens == windows.tokens else record(model, few, with_progress)
    losses = interventions.intervene(model, few, base, args.seed, with_progress)
    taken = statistics.taken(learned.experts)
    analysis = {
        "run": str(args.run),
        "family": subject.family,
        "steps": subject.steps,
        "precision": subject.precision,
        "context_length": model.context_length,
        "num_experts": model.num_experts,
        "top_k": model.top_k,
        "experts_per_token": report.rounded(taken.mean()),
        "varies": bool((taken != model.top_k).any()),
        "router": model.router,
        "sources": data.val_names,
        "val_tokens": windows.tokens,
        "val_loss": report.rounded(learned.loss, 8),
        "seed": args.seed,
        "findings": report.findings(model, learned) | subject.findings,
        "enough_tokens": float(taken.sum(-1).mean()) >= ENOUGH_ASSIGNMENTS * model.num_experts,
        "training_findings": subject.training_findings,
        "left_out": report.left_out(model, learned, losses),
        "intervention_tokens": few.tokens,
        "interventions": {name: report.rounded(loss, 8) for name, loss in losses.items()},
        "knockouts": knockouts and report.describe_knockouts(model, *knockouts, with_progress),
        "saturation": report.saturation(model, subject.steps, subject.probes()),
        "layers": report.describe_layers(model, windows, learned, len(data.val_names), speller, args.seed),
        "texts": [report.route_text(model, speller, *text) for text in texts or samples(data)],
    }
    written = page.write(output, analysis)
    if args.json:
        print_json(written)
    else:
        print_summary(written)


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        token_ids = tokenizer.encode(text)
    except UserError as error:
        raise UserError(f"--text: {error}") from None
    require(token_ids, "--text is empty. Give it a few words, or leave it out")
    require(
        len(token_ids) <= MAX_TEXT_TOKENS,
        f"--text has {len(token_ids):,} tokens, and the page shows at most {MAX_TEXT_TOKENS:,}. Shorten it",
    )
    return token_ids


def open_data(
    subject: Subject, flags: dict[str, Any], sources: list[str] | None, effort: Effort
) -> CorpusDataModule:
    if sources:
        require("source" not in flags, "--sources and --data.source both name the data. Leave one out")
        flags["source"] = dict.fromkeys(sources, 1)
    if "source" in flags:
        flags.setdefault("val_tokens", effort.named_sources)
    require(
        (flags.get("val_tokens") or 0) <= MAX_TOKENS,
        f"analyze reads at most {MAX_TOKENS:,} tokens. Lower --data.val_tokens",
    )
    data = subject.open_data(flags)
    data.val_tokens = min(data.val_tokens or MAX_TOKENS, MAX_TOKENS)
    return data


def spread(data: CorpusDataModule, tokens: int | None = None) -> Windows:
    document_end = data.text_tokenizer.eot_id if data.document_mask else None
    return Windows.spread_over(data.validation_windows(), tokens, document_end)


def of_each_source(data: CorpusDataModule, tokens: int | None) -> int | None:
    """`tokens`, or if that is more a window for each of a few sources."""
    window = int(data.validation_windows().spans[:, 2].max())
    return tokens and max(tokens, window * min(len(data.val_names), SAMPLES))


def plan_knockouts(
    args: Namespace, model: RoutedModel, data: CorpusDataModule, effort: Effort
) -> tuple[Windows, int | None] | None:
    """The windows that score each, and the budget of all."""
    if args.knockout_tokens == 0:
        return None
    given = args.knockout_budget
    budget = given or effort.knockout_budget
    share = (budget or SHARED_BY_KNOCKOUTS) // (len(model.layers) * model.num_experts)
    if budget:  # rounded up to whole windows, the shares would not all fit
        share -= share % model.context_length
    tokens = args.knockout_tokens or of_each_source(data, max(share, effort.least_for_a_knockout))
    windows = spread(data, tokens)
    if given is None:  # the default budget allows one at least, and gives way to --knockout_tokens
        return windows, None if args.knockout_tokens else budget and max(budget, windows.tokens)
    require(
        given >= windows.tokens,
        f"one knock-out takes {windows.tokens:,} tokens. Raise --knockout_budget, or set --knockout_tokens=0",
    )
    return windows, given


def samples(data: CorpusDataModule) -> list[tuple[str, list[int]]]:
    sources, names = data.validation_windows().sources, data.val_names
    chosen = evenly(len(names), SAMPLES).tolist()
    return [(names[source], ids_of(sources[source][:SAMPLE_TOKENS]).tolist()) for source in chosen]


def print_summary(analysis: dict[str, Any]) -> None:
    losses = analysis["interventions"]
    if analysis["intervention_tokens"] < analysis["val_tokens"] and analysis["val_loss"] is not None:
        print(f"loss on all {analysis['val_tokens']:,} tokens: {analysis['val_loss']:.4f}")
    print(f"validation loss on {analysis['intervention_tokens']:,} tokens")
    for name, loss in losses.items():
        change = (
            ""
            if name == "learned" or None in (loss, losses["learned"])
            else f"  {loss - losses['learned']:+.4f}"
        )
        print(f"  {name:<9} {'not finite' if loss is None else f'{loss:.4f}'}{change}")
    print()
    for layer in analysis["layers"] if analysis["varies"] else ():
        most, fewest = (
            " ".join(each["token"] for each in layer[key][:6]) for key in ("most_experts", "fewest_experts")
        )
        tokens = f"; most for {most}; fewest for {fewest}" if most else ""
        print(
            printable(f"layer {layer['layer']}: {layer['experts_per_token']:.2f} experts per token{tokens}")
        )
    for message in analysis["findings"].values() or [page.no_findings(analysis)]:
        print(f"on this data: {printable(message)}")
    for finding in analysis["training_findings"].values():
        print(printable(f"in training, at step {finding['step']}: {finding['message']}"))
    for reason in analysis["left_out"].values():
        print(f"left out: {reason}")
    for caveat in page.knockout_caveats(analysis):
        print(f"knock-outs: {caveat}")
    print()
    print_fields({"page": analysis["report"], "json": page.json_path(Path(analysis["report"]))})
