"""What a model's experts learned, whether its routing is healthy, and what that routing is worth."""

import json
from pathlib import Path
from typing import Any

from moe_lightning.analysis import page
from moe_lightning.analysis.analyze import AnalysisSettings, analyze
from moe_lightning.analysis.interventions import INTERVENTIONS
from moe_lightning.analysis.subjects import CONTEXT_LENGTH, LoadSettings, open_subject
from moe_lightning.commands.analyze_report import print_analysis
from moe_lightning.commands.analyze_study import choose_runs, is_study
from moe_lightning.commands.output import print_json, printable
from moe_lightning.commands.parsing import Parser, parse_with_data_flags, verb_parser
from moe_lightning.commands.progress import with_progress
from moe_lightning.errors import require


def make_parser() -> Parser:
    parser = verb_parser("analyze", __doc__, json=True, allow=True)
    parser.add_argument(
        "run",
        metavar="MODEL",
        help="A run folder, a checkpoint, or a transformers folder or Hub name. "
        "Of a study's folder, the first finished run of each arm with experts is analysed.",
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
        "--interventions",
        nargs="+",
        choices=INTERVENTIONS,
        default=list(INTERVENTIONS),
        help="The ways in which to overrule the routers. By default all. Each takes at least one pass.",
    )
    parser.add_argument(
        "--intervention_tokens",
        type=int,
        help="How many tokens each intervention reads. By default all, or fewer for a large model.",
    )
    parser.add_argument(
        "--knockout_tokens",
        type=int,
        help="How many tokens each knock-out of an expert reads. 0 skips the knock-outs. "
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
        interventions=args.interventions,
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
    folder = Path(args.run).expanduser()
    if is_study(folder):
        require(
            not args.output, "--output names one page, and a study has one in each arm's run. Leave it out"
        )
        _analyze_study(folder, settings, loading, data_flags, args.json)
        return
    subject = open_subject(args.run, loading)
    output = Path(args.output).expanduser() if args.output else subject.default_output()
    page.check_destination(output)
    analysis = analyze(subject, settings, data_flags, with_progress)
    page.write(output, analysis)
    if args.json:
        print_json(json.loads(page.to_json(output, analysis)))
    else:
        print_analysis(analysis, output)


def _analyze_study(
    folder: Path, settings: AnalysisSettings, loading: LoadSettings, data_flags: dict[str, Any], as_json: bool
) -> None:
    runs, skipped = choose_runs(folder)
    for run in runs.values():  # so that a mistake in the last arm is found before the first is analysed
        page.check_destination(open_subject(str(run), loading).default_output())
    arms = {}
    for arm, run in runs.items():
        subject = open_subject(str(run), loading)
        output = subject.default_output()
        analysis = analyze(subject, settings, data_flags, with_progress)
        page.write(output, analysis)
        if as_json:
            arms[arm] = json.loads(page.to_json(output, analysis))
        else:
            print(printable(f"arm {arm}: {run}"))
            print_analysis(analysis, output)
            print()
    if as_json:
        print_json({"study": str(folder.absolute()), "arms": arms, "skipped": skipped})
        return
    for arm, reason in skipped.items():
        print(printable(f"arm {arm} is left out: {reason}"))
