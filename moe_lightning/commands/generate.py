"""Sample from a run. Standard output gets the prompt and its continuation, or with --chat the answer."""

import sys

from moe_lightning.commands.parsing import PlainParser, add_allow_flag
from moe_lightning.inference.sampling import (
    Prompt,
    SamplingSettings,
    encode_prompts,
    read_prompts,
    sample,
    was_masked,
)
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.loading import load_model


def make_parser() -> PlainParser:
    parser = PlainParser(prog="moe-lightning generate", description=__doc__, allow_abbrev=False)
    parser.add_argument("run", help="A run folder or a checkpoint.")
    parser.add_argument(
        "--prompt",
        action="append",
        help="The text to continue. Repeat the flag for several. Without it, a new document is begun.",
    )
    parser.add_argument(
        "--chat", action="store_true", help="Ask the prompt through the chat template, and print the answer."
    )
    parser.add_argument(
        "--max_new_tokens",
        type=int,
        default=SamplingSettings.max_new_tokens,
        help="The most tokens to write. Default: %(default)s.",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=SamplingSettings.temperature,
        help="Higher values give more varied text, and 0 takes the likeliest token. Default: %(default)s.",
    )
    parser.add_argument("--top_k", type=int, help="Draw from the k likeliest tokens.")
    parser.add_argument("--top_p", type=float, help="Draw from the likeliest tokens that together reach p.")
    parser.add_argument(
        "--seed", type=int, default=SamplingSettings.seed, help="The seed of the draws. Default: %(default)s."
    )
    parser.add_argument(
        "--num_samples",
        type=int,
        default=SamplingSettings.num_samples,
        help="How many samples to draw for each prompt. Default: %(default)s.",
    )
    parser.add_argument(
        "--show_routing",
        action="store_true",
        help="Print the tensors' shapes, and how many of the prompts' tokens each expert gets, to stderr.",
    )
    parser.add_argument("--device", default="auto", help="Where the model runs. auto takes a GPU, if any.")
    add_allow_flag(parser)
    return parser


def main(argv: list[str]) -> None:
    args = make_parser().parse_args(argv)
    settings = SamplingSettings(
        prompts=args.prompt or SamplingSettings.prompts,
        chat=args.chat,
        num_samples=args.num_samples,
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
    )
    checkpoint = Checkpoint(args.run)
    tokenizer = checkpoint.open_tokenizer()
    model = checkpoint.with_whole_context(load_model(checkpoint, args.allow, args.device))
    prompts = encode_prompts(tokenizer, settings)
    if args.show_routing:
        print_routing(model, prompts)
    print("\n\n".join(sample(model, tokenizer, prompts, settings, was_masked(checkpoint))))


def print_routing(model: CausalLM, prompts: list[Prompt]) -> None:
    ids, out = read_prompts(model, prompts)
    assert out.logits is not None
    lines = [
        f"input_ids {list(ids.shape)} -> hidden {list(out.hidden.shape)} -> logits {list(out.logits.shape)}"
    ]
    for layer, routing in zip(model.arch.moe_layers, out.routings, strict=True):
        lines.append(
            f"layer {layer}: router logits {list(routing.logits.shape)}, "
            f"experts {list(routing.experts.shape)}, assignments {routing.counts().tolist()}"
        )
    if not out.routings:
        lines.append("a dense model routes nothing")
    print("\n".join(lines), file=sys.stderr)
