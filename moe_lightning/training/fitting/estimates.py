"""What a training step needs of each device, worked out from shapes alone."""

import math
from collections import Counter
from dataclasses import dataclass

from torch import nn

from moe_lightning.config.run_config import OwnClass, RunConfig
from moe_lightning.config.trainer import SHARDED_STRATEGIES
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.embedding import lookup_tables
from moe_lightning.parallel.units import float32_parts, sharing_groups
from moe_lightning.training.fitting.activations import ValueBytes, block_bytes, least_block_values, loss_bytes
from moe_lightning.training.lightning.strategies import expert_group_size
from moe_lightning.training.optim.building import parameter_rules
from moe_lightning.training.optim.freezing import matches

BACKWARD_SHARE = 0.25  # of a block's activations: what its backward pass allocates beside them
MUON_COPIES = 3  # of the largest weight, while it is orthogonalised


@dataclass(frozen=True)
class Needs:
    """For each device."""

    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    gathered_bytes: int  # the whole weights and gradients that FSDP holds for a while
    cast_bytes: int  # the 16-bit copies of weights that mixed precision keeps for the backward pass
    activation_bytes: int
    memory_bytes: int  # the peak, with temporary tensors. Not all of the above are held at once
    exchanged_bytes_per_step: int  # what it sends in one optimiser step, by ring collectives


def estimate_run(config: RunConfig, processes: int) -> Needs:
    arch = config.arch
    size = ValueBytes.of(config.trainer.precision_name)
    expert_group = expert_group_size(config.trainer.strategy, arch, processes, config.expert_parallel_size)
    tokens = _batch_size(config) * arch.context_length
    weights = _WeightBytes(config, processes, expert_group)

    blocks = [tokens * block_bytes(arch, layer, size, bool(expert_group)) for layer in range(arch.n_layers)]
    one_block = max(blocks) + max(weights.casts.values(), default=0)
    casts = sum(weights.casts.values())
    in_blocks = sum(blocks)
    recomputed = 0
    if config.model.activation_checkpointing:
        casts = 0
        in_blocks = tokens * arch.n_layers * arch.d_model * size.stored
        recomputed = one_block
    loss = loss_bytes(arch, tokens, size)

    # The moments of a step at which memory may peak. Lightning frees the last step's gradients only after a
    # step's first forward pass, and with accumulation they are there in each backward pass too.
    resident = weights.held + weights.moments + weights.outside_blocks
    kept = in_blocks + casts
    earlier_gradients = weights.gradients if config.trainer.accumulate_grad_batches > 1 else 0
    in_backward = weights.head_gradient + weights.block_in_backward
    in_backward += recomputed + round(BACKWARD_SHARE * max(blocks))
    one_blocks_share = kept // arch.n_layers
    peak = resident + max(
        weights.gradients + kept + weights.block_in_forward + recomputed,
        weights.gradients + kept + loss.kept + loss.temporary,
        earlier_gradients + kept - one_blocks_share + in_backward,  # as the backward pass begins
        weights.gradients + one_blocks_share + in_backward,  # as it ends
        weights.gradients + weights.at_end,
    )
    return Needs(
        parameter_bytes=weights.held,
        gradient_bytes=weights.gradients,
        optimizer_bytes=weights.moments,
        gathered_bytes=weights.gathered,
        cast_bytes=casts,
        activation_bytes=in_blocks + recomputed + loss.kept,
        memory_bytes=peak,
        exchanged_bytes_per_step=round(weights.exchanged + _travelling_bytes(config, tokens, expert_group)),
    )


def _travelling_bytes(config: RunConfig, tokens: int, expert_group: int | None) -> float:
    """What expert parallelism sends in a step, for tokens and their gradients."""
    arch = config.arch
    if expert_group is None or arch.moe is None:
        return 0
    trips = 6 if config.model.activation_checkpointing else 4  # there and back in each pass of the layer
    rows = tokens * sum(moe.top_k for moe in arch.moe_settings) * config.trainer.accumulate_grad_batches
    row_bytes = arch.d_model * ValueBytes.of(config.trainer.precision_name).computed
    return trips * rows * row_bytes * (expert_group - 1) / expert_group


class _WeightBytes:
    """What one process holds and sends for the weights."""

    def __init__(self, config: RunConfig, processes: int, expert_group: int | None) -> None:
        self._config = config
        self._processes = processes
        self._size = ValueBytes.of(config.trainer.precision_name)
        self.held = 0
        self.gradients = 0
        self.moments = 0
        self.exchanged = 0.0
        self.casts: Counter[int] = Counter()  # by group of blocks, as the next two are
        self._gathered: Counter[int] = Counter()
        self._scattered: Counter[int] = Counter()  # whole gradients, as they are sent
        self.outside_blocks = 0  # FSDP keeps these weights whole through both passes
        self._largest_whole = 0  # of the weights in blocks that FSDP does not shard, in values
        self._largest_for_muon = 0

        model = skeleton(config.arch)
        rules = parameter_rules(model, config.model.optim)
        groups = enumerate(sharing_groups(model.blocks))
        group_of = {
            weight: index for index, blocks in groups for each in blocks for weight in each.parameters()
        }
        exact = {weight for part in float32_parts(model.blocks) for weight in part.parameters()}
        experts = {weight for layer in model.moe_layers() for weight in layer.experts.parameters()}
        tables = lookup_tables(model)
        for name, weight in model.named_parameters():
            is_trained = matches(name, config.model.train_only)
            is_muon = is_trained and rules[weight] == "muon"
            group = group_of.get(weight)
            is_narrowed = group is not None and weight not in exact
            if weight in tables:  # whole in every process, and its gradient has only the rows that were read
                self.held += weight.numel() * self._size.stored
                self.moments += 2 * weight.numel() * self._size.stored if is_trained else 0
                continue
            if expert_group is not None and weight in experts:
                share = self._add_whole(weight.numel() // expert_group, processes // expert_group, is_trained)
            elif config.trainer.strategy in SHARDED_STRATEGIES:
                share = self._add_sharded(weight, group, is_narrowed, is_trained, is_muon)
                is_narrowed = False
            else:
                share = self._add_whole(weight.numel(), processes, is_trained)
            if is_narrowed and group is not None:
                self._largest_whole = max(self._largest_whole, share)
                if self._size.is_mixed and weight.ndim > 1:
                    self.casts[group] += share * self._size.computed
            if is_muon:
                self._largest_for_muon = max(
                    self._largest_for_muon, weight.numel() if weight.ndim == 2 else share
                )
            self.held += share * self._size.stored
            if is_trained:
                self.gradients += share * self._size.stored
                self.moments += share * self._size.stored * (1 if is_muon else 2)
        self._head = model.head_weight.numel() * self._size.stored

    def _add_whole(self, values: int, copies: int, is_trained: bool) -> int:
        """A weight, or a slice of the experts, of which `copies` processes each hold all `values`."""
        if is_trained:
            self.exchanged += 2 * values * self._size.stored * (copies - 1) / copies
        return values

    def _add_sharded(
        self, weight: nn.Parameter, group: int | None, is_narrowed: bool, is_trained: bool, is_muon: bool
    ) -> int:
        share = math.ceil(len(weight) / self._processes) * weight[0].numel()
        padded = share * self._processes
        gathered = padded * (self._size.computed if is_narrowed else self._size.stored)
        scattered = padded * self._size.stored if is_trained else 0
        if group is None:
            self.outside_blocks += gathered
            sent = gathered + scattered
        else:
            self._gathered[group] += gathered
            self._scattered[group] += scattered
            sent = 2 * gathered + scattered  # a block is gathered again for its backward pass
        sent *= self._config.trainer.accumulate_grad_batches
        if is_muon and weight.ndim == 2:
            sent += scattered  # Muon needs the whole matrix
        self.exchanged += sent * (self._processes - 1) / self._processes
        return share

    @property
    def block_in_forward(self) -> int:
        """A block's weights, the buffer in which they arrived, and that of the block before."""
        return 3 * max(self._gathered.values(), default=0)

    @property
    def block_in_backward(self) -> int:
        """A block's weights and gradients, the next one's weights, and the gradients that are being sent."""
        new_gradient = 0
        if self._config.trainer.accumulate_grad_batches > 1:  # it exists before it is added
            new_gradient = self._largest_whole * self._size.stored
        return self.block_in_forward + max(self._scattered.values(), default=0) + new_gradient

    @property
    def head_gradient(self) -> int:
        """It waits through the backward pass, if it is yet to be scattered or added to the embedding's."""
        return self._head if self.outside_blocks else 0

    @property
    def at_end(self) -> int:
        """For the gradients of the embeddings, or for the optimiser's step."""
        gradients = max(self._scattered.values(), default=0) + max(self.outside_blocks, self._head)
        if self._config.arch.tie_embeddings:  # the head's gradient and the embedding's, before they are added
            gradients += self._head
        return max(gradients, MUON_COPIES * self._largest_for_muon * self._size.stored)

    @property
    def gathered(self) -> int:
        if not self.outside_blocks:
            return 0
        in_blocks = self.block_in_forward + max(self._scattered.values(), default=0)
        return self.outside_blocks + self.head_gradient + in_blocks


def least_activation_bytes(config: RunConfig) -> int:
    """A lower bound: only what every path keeps for the backward pass, however the tokens are routed."""
    arch = config.arch
    fills_every_slot = all(layer.router.fills_every_slot for layer in skeleton(arch).moe_layers())
    blocks = [least_block_values(arch, layer, fills_every_slot) for layer in range(arch.n_layers)]
    values = sum(blocks)
    if config.model.activation_checkpointing or config.model.compile:  # either may recompute a block
        values = max(arch.n_layers * arch.d_model, *blocks)
    computed = ValueBytes.of(config.trainer.precision_name).computed
    return _batch_size(config) * arch.context_length * values * computed


def _batch_size(config: RunConfig) -> int:
    """0 for a DataModule of the user's own, whose batches are unknown."""
    return 0 if isinstance(config.data, OwnClass) else config.data.batch_size
