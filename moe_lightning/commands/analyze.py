"""What a model's experts learned, whether its routing is healthy, and what that routing is worth."""

import json
from pathlib import Path

from moe_lightning.analysis import page
from moe_lightning.analysis.analyze import AnalysisSettings, analyze
from moe_lightning.analysis.results import Analysis, LayerAnalysis
from moe_lightning.analysis.subjects import CONTEXT_LENGTH, LoadSettings, open_subject
from moe_lightning.commands.output import print_fields, print_json, printable
from moe_lightning.commands.parsing import Parser, parse_with_data_flags, verb_parser
from moe_lightning.commands.progress import with_progress

PRINTED_TOKENS = 6  # of those that take the most experts, and of those that take the fewest


def make_parser() -> Parser:
    parser = verb_parser("analyze", __doc__, json=True, allow=True)
    parser.add_argument(
        "run", metavar="MODEL", help="A run folder, a checkpoint, or a transformers folder or Hub name."
    )
    parser.add_argument(
        "--text", action="append", default=[], help="A text to colour by expert. Repeat the flag for several."
    )
    parser.add_argument(
        "--sources", nargs="+", metavar="SOURCE", help="Sources to compare, in place of the validation data."
    )
    parser.add_argument(
        "--output",
        help="Where to write the page. The JSON goes beside it. "
        "By default it is RUN/analysis.html, or analysis-NAME.html for any other model.",
    )
    parser.add_argument(
        "--context_length",
        type=int,
        help="The length of the windows that the model reads. "
        f"By default it is the length that the run was trained on, or else {CONTEXT_LENGTH}.",
    )
    parser.add_argument(
        "--intervention_tokens",
        type=int,
        help="How many tokens each intervention is scored on. By default all, or fewer for a large model.",
    )
    parser.add_argument(
        "--knockout_tokens",
        type=int,
        help="How many tokens each knock-out of an expert is scored on. 0 skips the knock-outs. "
        "By default a fixed number of tokens, or --knockout_budget, is divided among the experts.",
    )
    parser.add_argument(
        "--knockout_budget",
        type=int,
        help="The most tokens that all knock-outs together read. By default only a large model has a limit.",
    )
    parser.add_argument("--seed", type=int, default=0, help="The seed of the random and the shuffled routes.")
    parser.add_argument("--device", default="auto", help="Where the model runs. auto takes a GPU, if any.")
    parser.add_argument(
        "--precision",
        default="auto",
        choices=["auto", "float32", "bfloat16", "float16"],
        help="The precision of a transformers model. auto takes the stored one, or float32 if it is faster.",
    )
    parser.add_argument(
        "--tokenizer", help="Another tokenizer for a transformers model, named as for the verb import."
    )
    return parser


def main(argv: list[str]) -> None:
    args, data_flags = parse_with_data_flags(make_parser(), argv)
    settings = AnalysisSettings(
        texts=args.text,
        sources=args.sources,
        intervention_tokens=args.intervention_tokens,
        knockout_tokens=args.knockout_tokens,
        knockout_budget=args.knockout_budget,
        seed=args.seed,
    )
    loading = LoadSettings(
        allow=args.allow,
        device=args.device,
        precision=args.precision,
        tokenizer=args.tokenizer,
        context_length=args.context_length,
    )
    subject = open_subject(args.run, loading)
    output = Path(args.output).expanduser() if args.output else subject.default_output()
    page.check_destination(output)
    analysis = analyze(subject, settings, data_flags, with_progress)
    page.write(output, analysis)
    if args.json:
        print_json(json.loads(page.to_json(output, analysis)))
        return
    print_losses(analysis)
    print()
    print_findings(analysis)
    print()
    print_fields({"page": output.absolute(), "json": page.json_path(output.absolute())})


def print_losses(analysis: Analysis) -> None:
    if analysis.intervention_tokens < analysis.val_tokens and analysis.val_loss is not None:
        print(f"loss on all {analysis.val_tokens:,} tokens: {analysis.val_loss:.4f}")
    print(f"validation loss on {analysis.intervention_tokens:,} tokens")
    learned = analysis.interventions["learned"]
    for name, loss in analysis.interventions.items():
        if loss is None:
            print(f"  {name:<9} not finite")
        elif name == "learned" or learned is None:
            print(f"  {name:<9} {loss:.4f}")
        else:
            print(f"  {name:<9} {loss:.4f}  {loss - learned:+.4f}")


def describe_experts_per_token(layer: LayerAnalysis) -> str:
    line = f"layer {layer.layer}: {layer.experts_per_token:.2f} experts per token"
    if not layer.most_experts:
        return line
    most = " ".join(each.token for each in layer.most_experts[:PRINTED_TOKENS])
    fewest = " ".join(each.token for each in layer.fewest_experts[:PRINTED_TOKENS])
    return f"{line}; most for {most}; fewest for {fewest}"


def print_findings(analysis: Analysis) -> None:
    lines = []
    if analysis.varies:
        lines += [describe_experts_per_token(layer) for layer in analysis.layers]
    for message in analysis.findings.values():
        lines.append(f"on this data: {message}")
    if not analysis.findings:
        lines.append(f"on this data: {analysis.without_findings()}")
    for finding in analysis.training_findings.values():
        lines.append(f"in training, at step {finding['step']}: {finding['message']}")
    for reason in analysis.left_out.values():
        lines.append(f"left out: {reason}")
    for caveat in analysis.knockout_caveats():
        lines.append(f"knock-outs: {caveat}")
    print(printable("\n".join(lines)))
