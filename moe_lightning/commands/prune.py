"""Keep each layer's best experts, chosen on a source's training part and judged on the rest."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from moe_lightning.commands.output import print_fields, print_json
from moe_lightning.commands.parsing import verb_parser
from moe_lightning.commands.progress import with_progress
from moe_lightning.commands.run_data import open_run_data, parse_with_data_flags
from moe_lightning.convert.pruning import Score, best_experts, prune, pruned_architecture, score_experts
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.settings import DataSettings
from moe_lightning.errors import SetupWarning, require
from moe_lightning.runs.atomic import require_free
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.derived import write_run
from moe_lightning.runs.loading import load_model
from moe_lightning.training.monitor.evaluation import evaluate
from moe_lightning.training.summary import describe_model

LONGEST_WINDOW = 512


def parse(argv: list[str]) -> tuple[Any, dict[str, Any]]:
    parser = verb_parser("prune", __doc__, json=True)
    parser.add_argument("run", metavar="RUN", help="A run folder or a checkpoint.")
    parser.add_argument("new", metavar="NEW", help="The run folder to write: new, or empty.")
    parser.add_argument("--keep", type=int, required=True, help="Experts to keep in each layer.")
    parser.add_argument("--score", type=Score, default="weighted_norm", help="What ranks the experts.")
    parser.add_argument("--tokens", type=int, default=8192, help="Tokens to choose the experts on.")
    parser.add_argument("--context_length", type=int, help=f"Null: the run's, up to {LONGEST_WINDOW}.")
    parser.add_argument("--seed", type=int, default=0, help="Of those tokens, and of the random score.")
    parser.add_argument("--device", default="auto", help="Default: a CUDA card if there is one.")
    return parse_with_data_flags(parser, argv)


def main(argv: list[str]) -> None:
    args, data_flags = parse(argv)
    require(args.tokens >= 1, f"--tokens must be at least 1, not {args.tokens}")
    require(0 <= args.seed < 2**32, f"--seed must be from 0 to 2**32 - 1, not {args.seed}")
    require_free(args.new)
    checkpoint = Checkpoint(args.run)
    arch = pruned_architecture(checkpoint.arch, args.keep)
    assert arch.moe is not None
    window = min(arch.context_length, LONGEST_WINDOW) if args.context_length is None else args.context_length
    require(0 < window <= arch.context_length, f"--context_length must be from 1 to {arch.context_length}")
    if "source" in data_flags:
        data_flags = {"val_fraction": DataSettings.val_fraction, "val_tokens": 8192, **data_flags}
    data = open_run_data(checkpoint, data_flags, "fit", window, args.seed)
    model = load_model(checkpoint, device=args.device)
    tokenizer = checkpoint.tokenizer
    origin = checkpoint.as_origin("prune")
    del checkpoint  # its file is mapped into memory

    windows = -(-args.tokens // window)
    scores = score_experts(model, first_windows(data, windows), args.seed)
    kept = best_experts(scores[args.score], args.keep, arch.moe.router.groups)
    if args.score != "random" and (scores["tokens"].gather(1, kept) == 0).any():
        message = (
            "some kept experts got no token, so their choice is arbitrary. Raise --tokens, or keep fewer"
        )
        warnings.warn(message, SetupWarning, stacklevel=1)
    before = evaluate(model, with_progress(data.val_dataloader(), "loss before"), data.val_names)
    model = prune(model, kept)
    after = evaluate(model, with_progress(data.val_dataloader(), "loss after"), data.val_names)
    write_run(args.new, model, tokenizer, origin)

    result = {
        "run": args.new,
        "score": args.score,
        "tokens": windows * window,
        "val_tokens": after["val_tokens"],
    }
    result |= {"val_loss_before": before["val_loss"], "val_loss": after["val_loss"]}
    result["total_parameters"] = describe_model(arch)["total_parameters"]
    if args.json:
        print_json({**result, "kept": kept.tolist()})
    else:
        print_fields(result)


def first_windows(data: CorpusDataModule, count: int) -> Iterator[Tensor]:
    starts = with_progress(range(0, count, data.batch_size), "scoring experts")
    for start, batch in zip(starts, data.train_dataloader(), strict=False):
        yield batch["input_ids"][: count - start]
