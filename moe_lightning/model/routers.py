"""Routers: which experts a token visits, and with what weights."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_lightning.class_paths import construct, find_class
from moe_lightning.errors import UserError, require
from moe_lightning.kernels.precision import without_autocast
from moe_lightning.kernels.sorting import check_experts
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.context import TokenHistory
from moe_lightning.model.initialization import init_matrix
from moe_lightning.model.routing import Routing
from moe_lightning.model.slots import EMPTY, Slots, with_empty_slots


class Router(nn.Module):
    """Learned top-k routing in four steps: `logits`, `scores`, `select`, `weigh`.

    A router of your own overrides any of them. Each must treat tokens one by one, or the model stops
    being causal, and `earlier_ids` gives the ids before them. All run in float32, whatever the precision of
    the rest. `token_ids` is None if an `MoELayer` was called without them. Any `zero_experts` follow the real
    experts in every step.
    """

    selection_bias: Tensor  # [experts]. Balancers update it. It moves the choice, but never the weights
    previous_routing: Routing | None = None  # the previous MoE layer's routing, during a call
    _history: TokenHistory | None = None  # during a call
    training_step = 0  # the optimiser steps that the model has taken

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        assert arch.moe is not None
        self.moe = arch.moe
        self.config = arch.moe.router
        self.layer = layer
        outputs = arch.moe.num_experts + arch.moe.zero_experts
        self.weight = nn.Parameter(init_matrix(arch, "router", outputs, arch.d_model))
        self.register_buffer("selection_bias", torch.zeros(arch.moe.num_experts, dtype=torch.float32))

    def forward(self, x: Tensor, token_ids: Tensor | None, mask: Tensor) -> Routing:
        """Route `x` [tokens, d_model]. `token_ids` is [batch, time], and `mask` [tokens]."""
        batch, time = (1, x.shape[0]) if token_ids is None else token_ids.shape
        token_ids = None if token_ids is None else token_ids.flatten()
        with without_autocast(x):
            logits = self.logits(x if x.dtype.itemsize >= 4 else x.float(), token_ids)
            logits = self._with_temperature_and_noise(logits)
            scores = self.scores(logits)
            probs = self._probabilities(scores)
            chosen = self.select(scores.detach(), token_ids)
            slots = self._slots(scores, chosen)
            weights = self.weigh(slots.scores, slots.outputs)
            return self._routing(logits, scores, probs, slots, weights, mask, (batch, time))

    def logits(self, x: Tensor, token_ids: Tensor | None) -> Tensor:
        """[tokens, d_model], [tokens] -> [tokens, experts]"""
        return F.linear(x, self.weight.to(x.dtype))

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.config.score == "softmax" else logits.sigmoid()

    def select(self, scores: Tensor, token_ids: Tensor | None) -> Tensor:
        """[tokens, experts], [tokens] -> [tokens, top_k]. EMPTY, which is -1, leaves a slot empty."""
        bias = self.selection_bias
        if self.moe.zero_experts:
            bias = F.pad(bias, (0, self.moe.zero_experts))
        merit = scores + bias
        if self.config.top_groups < self.config.groups:
            merit = limit_to_groups(merit, self.config.groups, self.config.top_groups)
        return merit.topk(self.moe.top_k).indices

    def weigh(self, scores: Tensor, experts: Tensor) -> Tensor:
        """[tokens, experts], [tokens, top_k] -> [tokens, top_k]"""
        weights = scores.gather(-1, experts)
        if self.moe.renormalizes and self.moe.top_k == 1:
            weights = weights * 0 + 1  # w / w leaves rounding noise in the gradient, which Adam would follow
        elif self.moe.renormalizes:
            weights = normalize(weights)
        return weights if self.config.scale == 1 else weights * self.config.scale

    def earlier_ids(self, n: int) -> Tensor:
        """[tokens]: the id `n` places before each token, or -1 if its row or its document has none."""
        if self._history is None:
            raise UserError("earlier_ids needs the token ids. Call the layer as layer(x, token_ids)")
        return self._history.earlier_ids(n).flatten()

    def call_in_context(
        self,
        x: Tensor,
        token_ids: Tensor | None,
        mask: Tensor,
        previous: Routing | None,
        history: TokenHistory | None,
    ) -> Routing:
        """Call the router, with `previous_routing` and `earlier_ids` there for a subclass to read."""
        if previous is None and type(self) in BUILT_IN_CLASSES:
            return self(x, token_ids, mask)
        self.previous_routing = previous
        self._history = history
        try:
            return self(x, token_ids, mask)
        finally:  # keeping them would keep the batch's graph alive
            self.previous_routing = None
            self._history = None

    @property
    def fills_every_slot(self) -> bool:
        """Whether the code alone shows that no slot is ever empty, so that nothing has to look for one."""
        # `self.select.__func__` cannot tell, because it is another object under torch.compile.
        is_top_k = type(self).select in TOP_K_SELECTS and "select" not in self.__dict__
        return is_top_k and type(self).forward is Router.forward and not self.moe.zero_experts

    def _with_temperature_and_noise(self, logits: Tensor) -> Tensor:
        if self.config.temperature != 1:
            logits = logits / self.config.temperature
        if self.training and self.config.noise:
            logits = logits + self.config.noise * torch.randn_like(logits)
        return logits

    def _of_real_experts(self, values: Tensor) -> Tensor:
        return values[:, : self.moe.num_experts] if self.moe.zero_experts else values

    def _probabilities(self, scores: Tensor) -> Tensor:
        """The scores, normalised over the real experts. Balancers and statistics read them."""
        is_softmax = self.config.score == "softmax" and type(self).scores is Router.scores
        if is_softmax and not self.moe.zero_experts:
            return scores
        return normalize(self._of_real_experts(scores))

    def _slots(self, scores: Tensor, chosen: Tensor) -> Slots:
        """Check what `select` returned, and give each empty slot a valid index."""
        if self.fills_every_slot:
            return Slots(scores, outputs=chosen, experts=chosen)
        shape = [scores.shape[0], self.moe.top_k]
        if list(chosen.shape) != shape or chosen.is_floating_point():
            raise UserError(
                f"{type(self).__name__}.select returned {chosen.dtype} of {list(chosen.shape)}, not "
                f"indices of [tokens, top_k], {shape}. Set model.arch.moe.top_k to the most experts that a "
                "token may visit, and fill unused slots with -1"
            )
        check_experts(chosen, self.moe.num_experts + self.moe.zero_experts, EMPTY)
        return with_empty_slots(scores, chosen.long(), self.moe)

    def _routing(
        self,
        logits: Tensor,
        scores: Tensor,
        probs: Tensor,
        slots: Slots,
        weights: Tensor,
        mask: Tensor,
        shape: tuple[int, int],
    ) -> Routing:
        """A Routing knows only the real experts. To it, a zero-computation expert is an empty slot."""
        empty = torch.zeros_like(slots.experts, dtype=torch.bool) if slots.empty is None else slots.empty
        return Routing(
            logits=self._of_real_experts(logits),
            scores=self._of_real_experts(scores),
            probs=probs,
            experts=slots.experts,
            weights=slots.expert_weights(weights),
            mask=mask,
            dropped=torch.zeros_like(empty),
            shape=shape,
            empty=empty,
            passthrough=slots.passthrough(weights),
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # In bfloat16 a step of 0.001 is lost on a bias of 0.5. So the bias moves, but stays in float32.
        bias = self.selection_bias
        super()._apply(fn, recurse)
        if self.selection_bias.dtype != torch.float32:
            self.selection_bias = bias.to(self.selection_bias.device)
        return self


class HashRouter(Router):
    """Fixed routing by a hash of the token id (Roller et al. 2021): the control for a learned router."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch, layer)
        del self.weight

    def logits(self, x: Tensor, token_ids: Tensor | None) -> Tensor:
        return x.new_zeros(len(x), self.moe.num_experts)

    def select(self, scores: Tensor, token_ids: Tensor | None) -> Tensor:
        if token_ids is None:
            raise UserError("HashRouter routes by token id. Call the layer as layer(x, token_ids)")
        experts = torch.arange(self.moe.num_experts, device=token_ids.device)
        key = token_ids[:, None] * self.moe.num_experts + experts + (self.layer + 1) * 0x3C6EF372
        for _ in range(3):  # an integer mix, so that every device and torch release agrees
            key = key & 0xFFFFFFFF
            key = (key ^ (key >> 16)) * 0x45D9F3B
        merit = (key & 0xFFFFFFFF) * self.moe.num_experts + experts  # adding the index rules out ties
        return merit.topk(self.moe.top_k).indices

    def weigh(self, scores: Tensor, experts: Tensor) -> Tensor:
        return scores.new_full(experts.shape, self.config.scale / self.moe.top_k)


class TopPRouter(Router):
    """The fewest experts whose probabilities add up to `p`, and at most top_k (Huang et al. 2024)."""

    def __init__(self, arch: Architecture, layer: int, p: float = 0.4) -> None:
        super().__init__(arch, layer)
        require(
            isinstance(p, int | float) and 0 < p <= 1,
            f"TopPRouter's p must be above 0 and at most 1, not {p!r}",
        )
        require(self.moe.top_k > 1, "TopPRouter needs room to vary. Set model.arch.moe.top_k to 2 or more")
        self.p = p

    def select(self, scores: Tensor, token_ids: Tensor | None) -> Tensor:
        best = super().select(scores, token_ids)
        cumulative = normalize(scores).gather(-1, best).cumsum(-1)
        before_this_expert = F.pad(cumulative[:, :-1], (1, 0))
        return best.masked_fill(before_this_expert >= self.p, EMPTY)


class ReLURouter(Router):
    """The experts with a positive logit, which is their weight, and at most top_k (Wang et al. 2025).

    The balancer `AdaptiveL1` holds their mean number at the target.
    """

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch, layer)
        require(
            not self.moe.renormalizes and self.config.groups == 1,
            "ReLURouter takes no groups, and renormalised weights would escape its L1 term. "
            "Set model.arch.moe.router.groups=1 and renormalize=false",
        )

    def scores(self, logits: Tensor) -> Tensor:
        return logits.relu()

    def select(self, scores: Tensor, token_ids: Tensor | None) -> Tensor:
        best = super().select(scores.masked_fill(scores == 0, -1e30), token_ids)
        return best.masked_fill(scores.gather(-1, best) == 0, EMPTY)


def normalize(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def limit_to_groups(merit: Tensor, groups: int, top_groups: int) -> Tensor:
    """Rule out experts outside a token's best groups, each judged by its two best experts (DeepSeek-V3)."""
    grouped = merit.unflatten(-1, (groups, -1))  # [tokens, groups, experts per group]
    group_merit = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
    best = group_merit.topk(top_groups).indices
    excluded = torch.ones_like(group_merit, dtype=torch.bool).scatter(-1, best, False)
    return grouped.masked_fill(excluded[..., None], -torch.inf).flatten(-2)


TOP_K_SELECTS = (Router.select, HashRouter.select)
BUILT_IN_CLASSES = (Router, HashRouter, TopPRouter, ReLURouter)
BUILT_IN_ROUTERS: dict[str, type[Router]] = {cls.__name__: cls for cls in BUILT_IN_CLASSES}


def build_router(arch: Architecture, layer: int) -> Router:
    assert arch.moe is not None
    config = arch.moe.router
    cls = find_class(config.class_path, Router, BUILT_IN_ROUTERS)
    return construct(cls, arch, layer, init_args=config.init_args)
