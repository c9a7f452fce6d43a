"""Loss, perplexity and bits per byte of a run, on its own validation set or on all of --data.source."""

from moe_lightning.analysis.health import UNCHECKED
from moe_lightning.commands.output import print_fields, print_json
from moe_lightning.commands.parsing import parse_with_data_flags, verb_parser
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.loading import load_model
from moe_lightning.runs.run_data import open_run_data
from moe_lightning.training.monitor.evaluation import evaluate
from moe_lightning.training.summary import describe_model


def main(argv: list[str]) -> None:
    parser = verb_parser("validate", __doc__, json=True, allow=True)
    parser.add_argument("run", help="A run folder or a checkpoint.")
    parser.add_argument("--device", default="auto", help="Where the model runs.")
    args, data_flags = parse_with_data_flags(parser, argv)

    checkpoint = Checkpoint(args.run)
    model = load_model(checkpoint, args.allow, args.device)
    data = open_run_data(checkpoint, data_flags)
    result = evaluate(model, data.val_dataloader(), data.val_names)
    size = describe_model(model.arch, result.get("experts_per_token"))
    result |= {"steps": checkpoint.step, **size, "data_sha256": data.data_sha256}
    if checkpoint.is_unchecked:
        result["causality_unchecked"] = True
    if args.json:
        print_json(result)
        return
    by_source = {f"val loss on {name}": loss for name, loss in result.pop("val_loss_by_source", {}).items()}
    for key in ("expert_usage", "experts_per_token_by_layer"):
        result.pop(key, None)
    if result.pop("causality_unchecked", False):
        result["warning"] = UNCHECKED
    print_fields(result | by_source)
