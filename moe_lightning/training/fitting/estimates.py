"""What a training step needs of each device, worked out from shapes alone."""

import math
from collections import Counter
from dataclasses import dataclass

from moe_lightning.config.run_config import OwnClass, RunConfig
from moe_lightning.config.trainer import SHARDED_STRATEGIES
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.training.lightning.strategies import expert_group_size
from moe_lightning.training.optim.building import parameter_rules
from moe_lightning.training.optim.freezing import matches

# The bytes of a value, by precision. Any other precision has 4.
STORED_BYTES = {"bf16-true": 2, "64-true": 8}
COMPUTED_BYTES = {**STORED_BYTES, "bf16-mixed": 2, "16-mixed": 2}


@dataclass(frozen=True)
class Needs:
    """For each device."""

    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    gathered_bytes: int  # the whole weights that FSDP holds for a while
    activation_bytes: int
    memory_bytes: int  # the sum of the above
    exchanged_bytes_per_step: int  # what it sends in one optimiser step, by ring collectives


def estimate_run(config: RunConfig, processes: int) -> Needs:
    arch = config.arch
    stored = STORED_BYTES.get(config.trainer.precision_name, 4)
    computed = COMPUTED_BYTES.get(config.trainer.precision_name, 4)
    expert_group = expert_group_size(config.trainer.strategy, arch, processes, config.expert_parallel_size)
    tokens = _batch_size(config) * arch.context_length
    weights = _WeightCounts(config, processes, expert_group)

    exchanged = weights.exchanged * stored
    if expert_group is not None and arch.moe is not None:
        trips = 6 if config.model.activation_checkpointing else 4  # there and back in each pass of the layer
        rows = tokens * arch.moe.top_k * len(arch.moe_layers) * config.trainer.accumulate_grad_batches
        exchanged += trips * rows * arch.d_model * computed * (expert_group - 1) / expert_group

    # FSDP holds the weights and gradients of the block at work, and the weights of the one being fetched.
    outside_blocks = weights.gathered.pop("rest", 0)
    gathered = 2 * outside_blocks + 3 * max(weights.gathered.values(), default=0)
    activations = _activation_values(arch, config.model.activation_checkpointing)
    memory = {
        "parameter_bytes": weights.held * stored,
        "gradient_bytes": weights.gradients * stored,
        "optimizer_bytes": weights.moments * stored,
        "gathered_bytes": gathered * stored,
        "activation_bytes": tokens * activations * computed,
    }
    return Needs(**memory, memory_bytes=sum(memory.values()), exchanged_bytes_per_step=round(exchanged))


class _WeightCounts:
    """The values that one process holds and sends for the weights."""

    def __init__(self, config: RunConfig, processes: int, expert_group: int | None) -> None:
        self.held = 0
        self.gradients = 0
        self.moments = 0
        self.exchanged = 0.0
        self.gathered: Counter[str] = Counter()  # by FSDP's unit: each block, and the rest
        model = skeleton(config.arch)
        rules = parameter_rules(model, config.model.optim)
        others = (processes - 1) / processes
        for name, weight in model.named_parameters():
            size = weight.numel()
            is_trained = matches(name, config.model.train_only)
            is_muon = is_trained and rules[weight] == "muon"
            if expert_group is not None and ".experts." in name:
                share = size // expert_group
                copies = processes // expert_group
                if is_trained:
                    self.exchanged += 2 * share * (copies - 1) / copies
            elif config.trainer.strategy in SHARDED_STRATEGIES:
                share = math.ceil(len(weight) / processes) * weight[0].numel()
                unit = name.split(".")[1] if name.startswith("blocks.") else "rest"
                self.gathered[unit] += size
                trips = 1 if unit == "rest" else 2  # a block is gathered again for its backward pass
                if is_trained:
                    trips += 1  # its gradient is scattered
                trips *= config.trainer.accumulate_grad_batches
                if is_muon and weight.ndim == 2:
                    trips += 1  # Muon needs the whole matrix
                self.exchanged += trips * size * others
            else:
                share = size
                if is_trained:
                    self.exchanged += 2 * size * others
            self.held += share
            if is_trained:
                self.gradients += share
                self.moments += share if is_muon else 2 * share


def _activation_values(arch: Architecture, checkpointing: bool) -> int:
    """Roughly the values that one token leaves behind for the backward pass."""
    per_hidden = 3 if arch.activation == "swiglu" else 2
    attention = 4 * arch.d_model + (3 * arch.n_heads + 3 * arch.kv_heads) * arch.d_head
    blocks = [attention + per_hidden * arch.d_ff] * arch.n_layers
    moe = arch.moe
    if moe is not None:
        experts = per_hidden * arch.d_expert * (moe.top_k + moe.shared_experts)
        for layer in arch.moe_layers:
            blocks[layer] = attention + experts + moe.top_k * arch.d_model + 4 * moe.num_experts
    if checkpointing:
        return arch.n_layers * arch.d_model + max(blocks)
    return sum(blocks)


def least_activation_bytes(config: RunConfig) -> int:
    """A lower bound: only what every path keeps for the backward pass, however the tokens are routed."""
    arch = config.arch
    moe = arch.moe
    widths = [arch.d_ff] * arch.n_layers
    if moe is not None:
        router = skeleton(arch).moe_layers()[0].router
        surely_visited = moe.top_k if router.fills_every_slot and moe.capacity_factor is None else 0
        for layer in arch.moe_layers:
            widths[layer] = arch.d_expert * (surely_visited + moe.shared_experts)
    # The inputs of both norms, the queries, keys, values and their result, and the first product.
    attention = 2 * arch.d_model + 2 * (arch.n_heads + arch.kv_heads) * arch.d_head
    per_hidden = 2 if arch.activation == "swiglu" else 1
    blocks = [attention + per_hidden * width for width in widths]
    values = sum(blocks)
    if config.model.activation_checkpointing or config.model.compile:  # either may recompute a block
        values = max(arch.n_layers * arch.d_model, *blocks)
    computed = COMPUTED_BYTES.get(config.trainer.precision_name, 4)
    return _batch_size(config) * arch.context_length * values * computed


def _batch_size(config: RunConfig) -> int:
    """0 for a DataModule of the user's own, whose batches are unknown."""
    return 0 if isinstance(config.data, OwnClass) else config.data.batch_size
