"""Sample from a run. Standard output gets the prompt and its continuation, or with --chat the answer."""

import argparse
import sys
from functools import partial
from itertools import takewhile

import torch

from moe_lightning.commands.parsing import PlainParser
from moe_lightning.data.readers.chats import plain_heading
from moe_lightning.data.tokenize.chat_format import answer_ends, chat_prompt
from moe_lightning.errors import UserError
from moe_lightning.model.generation import generate
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.loading import load_model


def parse(argv: list[str]) -> argparse.Namespace:
    parser = PlainParser(prog="moe-lightning generate", description=__doc__, allow_abbrev=False)
    parser.add_argument("run", help="A run folder or a checkpoint.")
    parser.add_argument(
        "--prompt", action="append", help="Text to continue; repeat for a batch. Default: a new document."
    )
    parser.add_argument(
        "--chat", action="store_true", help="Ask the prompt through the chat template, and print the answer."
    )
    parser.add_argument("--max_new_tokens", type=int, default=200, help="Default: 200.")
    parser.add_argument(
        "--temperature", type=float, default=0.8, help="0 takes the likeliest token. Default: 0.8."
    )
    parser.add_argument("--top_k", type=int, help="Draw from the k likeliest tokens.")
    parser.add_argument("--top_p", type=float, help="Draw from the likeliest tokens that together reach p.")
    parser.add_argument("--seed", type=int, default=0, help="Default: 0.")
    parser.add_argument("--num_samples", type=int, default=1, help="Samples for each prompt. Default: 1.")
    parser.add_argument(
        "--show_routing", action="store_true", help="Print shapes and assignment counts to stderr."
    )
    parser.add_argument("--device", default="auto", help="Default: a CUDA card if there is one.")
    parser.add_argument(
        "--allow", action="append", default=[], help="A class or module that loading may import."
    )
    return parser.parse_args(argv)


@torch.no_grad()
def show_routing(model: CausalLM, prompts: list[list[int]]) -> None:
    windows = [prompt[-model.arch.context_length :] for prompt in prompts]
    time, device = max(map(len, windows)), model.token_embedding.weight.device
    ids = torch.tensor([window + [0] * (time - len(window)) for window in windows], device=device)
    mask = torch.tensor([[i < len(window) for i in range(time)] for window in windows], device=device)
    out = model(ids, mask)
    lines = [
        f"input_ids {list(ids.shape)} -> hidden {list(out.hidden.shape)} -> logits {list(out.logits.shape)}"
    ]
    for layer, routing in zip(model.arch.moe_layers, out.routings, strict=True):
        lines.append(
            f"layer {layer}: router logits {list(routing.logits.shape)}, "
            f"experts {list(routing.experts.shape)}, assignments {routing.counts().tolist()}"
        )
    print("\n".join(lines if out.routings else [*lines, "a dense model routes nothing"]), file=sys.stderr)


def main(argv: list[str]) -> None:
    args = parse(argv)
    if args.num_samples < 1:
        raise UserError(f"--num_samples must be at least 1, not {args.num_samples}")
    if args.chat and not all(args.prompt or [""]):
        raise UserError("--chat needs something to ask. Give it a --prompt")
    checkpoint = Checkpoint(args.run)
    tokenizer, model = checkpoint.open_tokenizer(), load_model(checkpoint, args.allow, args.device)
    texts = [text for text in args.prompt or [""] for _ in range(args.num_samples)]
    if tokenizer.eot_id is None and not all(texts):
        raise UserError("this run has no end-of-text token to start from. Give it a --prompt")
    encode = partial(chat_prompt, tokenizer) if args.chat else tokenizer.encode
    prompts = [encode(text) or [tokenizer.eot_id or 0] for text in texts]
    ends = answer_ends(tokenizer) if args.chat else []
    if args.show_routing:
        show_routing(model, prompts)
    continuations = generate(
        model,
        prompts,
        args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        stop_id=ends[0] if ends else tokenizer.eot_id,
        vocab_size=tokenizer.vocab_size,
    )
    samples = []
    for text, prompt, new in zip(texts, prompts, continuations, strict=True):
        # Decoded together: some tokenizers drop the space before the first token that they decode.
        known = prompt if text else []
        new = list(takewhile(lambda token: token not in ends, new))
        written = tokenizer.decode(known + new)[len(tokenizer.decode(known)) :]
        if args.chat and tokenizer.chat_template is None:  # no token ends a turn of the plain form
            written = written.partition(f"\n{plain_heading('user')}")[0]
        samples.append(written.strip() if args.chat else text + written)
    print("\n\n".join(samples))
