"""What a training step needs of each device, worked out from shapes alone."""

from typing import Any

from moe_lightning.config.optim import OptimConfig
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.training.lightning.strategies import expert_group_size
from moe_lightning.training.lightning.trainer import precision_name
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.optim.building import parameter_rules
from moe_lightning.training.optim.freezing import matches

STORED_BYTES = {"bf16-true": 2, "64-true": 8}
COMPUTED_BYTES = {**STORED_BYTES, "bf16-mixed": 2, "16-mixed": 2}


def activation_values(arch: Architecture, checkpointing: bool) -> int:
    """Roughly the values that one token leaves behind for the backward pass."""
    per_hidden = 3 if arch.activation == "swiglu" else 2
    attention = 4 * arch.d_model + (3 * arch.n_heads + 3 * arch.kv_heads) * arch.d_head
    blocks = [attention + per_hidden * arch.d_ff] * arch.n_layers
    if (moe := arch.moe) is not None:
        experts = per_hidden * arch.d_expert * (moe.top_k + moe.shared_experts)
        for layer in arch.moe_layers:
            blocks[layer] = attention + experts + moe.top_k * arch.d_model + 4 * moe.num_experts
    return arch.n_layers * arch.d_model + max(blocks) if checkpointing else sum(blocks)


def estimate(
    arch: Architecture,
    optim: OptimConfig,
    *,
    strategy: str,
    processes: int,
    expert_group: int | None,
    precision: str,
    batch_size: int,
    accumulation: int,
    checkpointing: bool,
    train_only: list[str] | None = None,
) -> dict[str, int]:
    """Bytes for each device. Those exchanged are what it sends in one optimiser step, by ring collectives."""
    stored, computed = STORED_BYTES.get(precision, 4), COMPUTED_BYTES.get(precision, 4)
    tokens = batch_size * arch.context_length
    sharded = strategy in ("fsdp2", "expert_parallel")
    others = (processes - 1) / processes
    held = gradients = moments = 0
    exchanged = 0.0
    gathered: dict[str, int] = {}  # by FSDP unit: each block, and the rest
    model = skeleton(arch)
    rules = parameter_rules(model, optim)
    for name, weight in model.named_parameters():
        size = weight.numel()
        is_trained = matches(name, train_only)
        muon = is_trained and rules[weight] == "muon"
        if expert_group is not None and ".experts." in name:
            share, copies = size // expert_group, processes // expert_group
            exchanged += is_trained * 2 * share * stored * (copies - 1) / copies
        elif sharded:
            share = -(-len(weight) // processes) * weight[0].numel()
            unit = name.split(".")[1] if name.startswith("blocks.") else "rest"
            gathered[unit] = gathered.get(unit, 0) + size
            gathers = 1 if unit == "rest" else 2  # a block is gathered again for its backward pass
            trips = (gathers + is_trained) * accumulation + (muon and weight.ndim == 2)
            exchanged += trips * size * stored * others
        else:
            share = size
            exchanged += is_trained * 2 * size * stored * others
        held += share
        gradients += is_trained * share
        moments += is_trained * (share if muon else 2 * share)
    if expert_group is not None and arch.moe is not None:
        trips = 6 if checkpointing else 4  # there and back, in each pass through the layer
        rows = tokens * arch.moe.top_k * len(arch.moe_layers) * accumulation
        exchanged += trips * rows * arch.d_model * computed * (expert_group - 1) / expert_group

    rest = gathered.pop("rest", 0)
    memory = {
        "parameter_bytes": held * stored,
        "gradient_bytes": gradients * stored,
        "optimizer_bytes": moments * stored,
        # Whole weights and gradients of the block at work, and the weights of the one being fetched.
        "gathered_bytes": (2 * rest + 3 * max(gathered.values(), default=0)) * stored,
        "activation_bytes": tokens * activation_values(arch, checkpointing) * computed,
    }
    return {**memory, "memory_bytes": sum(memory.values()), "exchanged_bytes_per_step": round(exchanged)}


def batch_size_of(config: dict[str, Any]) -> int:
    """0 for a DataModule of the user's own, whose batches are unknown."""
    return 0 if "class_path" in config["data"] else config["data"]["batch_size"]


def estimate_run(config: dict[str, Any], module: LanguageModelModule, processes: int) -> dict[str, int]:
    trainer, arch = config["trainer"], module.arch
    return estimate(
        arch,
        module.optim,
        strategy=trainer["strategy"],
        processes=processes,
        expert_group=expert_group_size(trainer["strategy"], arch, processes, config["expert_parallel_size"]),
        precision=precision_name(trainer),
        batch_size=batch_size_of(config),
        accumulation=trainer["accumulate_grad_batches"],
        checkpointing=module.activation_checkpointing,
        train_only=module.train_only,
    )


def least_activation_bytes(config: dict[str, Any], module: LanguageModelModule) -> int:
    """A lower bound: only what every path keeps for the backward pass, however the tokens are routed."""
    arch, moe = module.arch, module.arch.moe
    widths = [arch.d_ff] * arch.n_layers
    if moe is not None:
        is_top_k = skeleton(arch).moe_layers()[0].router.fills_every_slot and moe.capacity_factor is None
        for layer in arch.moe_layers:
            widths[layer] = arch.d_expert * (moe.top_k * is_top_k + moe.shared_experts)
    # The inputs of both norms, the queries, keys, values and their result, and the first product.
    attention = 2 * arch.d_model + 2 * (arch.n_heads + arch.kv_heads) * arch.d_head
    blocks = [attention + (2 if arch.activation == "swiglu" else 1) * width for width in widths]
    recomputes = module.activation_checkpointing or module.compiles
    values = max(arch.n_layers * arch.d_model, *blocks) if recomputes else sum(blocks)
    computed = COMPUTED_BYTES.get(precision_name(config["trainer"]), 4)
    return batch_size_of(config) * arch.context_length * values * computed
