"""One of our own models, as a RoutedModel."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from moe_lightning.analysis.health import Observation, diagnose
from moe_lightning.analysis.routed_model import Hook, Routes
from moe_lightning.analysis.similarity import expert_similarity
from moe_lightning.analysis.windows import Windows
from moe_lightning.model.routing import Routing
from moe_lightning.model.transformer import CausalLM


def _after_router(
    hook: Hook, layer: int, missing_slots: int, _router: nn.Module, args: tuple[Tensor, ...], routing: Routing
) -> Routing:
    """A forward hook that shows a router's choice to `hook`, and follows its answer."""
    experts = routing.experts
    if routing.empty is not None:
        experts = experts.masked_fill(routing.empty, -1)
    experts = F.pad(experts, (0, missing_slots), value=-1)
    weights = F.pad(routing.weights, (0, missing_slots))
    wanted = hook(
        layer, Routes(args[0], experts, weights, routing.passthrough, routing.logits, routing.probs)
    )
    if wanted is None:
        return routing
    experts = wanted.experts[:, : routing.top_k]
    empty = experts < 0
    return routing._replace(
        experts=routing.experts.where(empty, experts),  # in a Routing, an empty slot has a valid index
        weights=wanted.weights[:, : routing.top_k],
        empty=empty,
        passthrough=wanted.passthrough,
    )


class OwnModel:
    def __init__(self, model: CausalLM, context_length: int | None = None) -> None:
        settings = model.arch.moe_settings
        self.model = model
        self.router = ", ".join(dict.fromkeys(moe.router.class_path for moe in settings))
        self.layers = list(model.arch.moe_layers)
        self.expert_counts = [moe.num_experts for moe in settings]
        self.top_k = max(moe.top_k for moe in settings)
        self.reachable_experts = min(moe.reachable_experts for moe in settings)
        self.context_length = context_length or model.arch.context_length

    def token_losses(self, batch: Windows, hook: Hook) -> Tensor | None:
        batch = batch.to(self.model.token_embedding.weight.device)
        routers = self.model.routers()
        slots = max(router.moe.top_k for router in routers)
        with ExitStack() as hooks:
            for index, router in enumerate(routers):
                after_router = partial(_after_router, hook, index, slots - router.moe.top_k)
                hooks.enter_context(router.register_forward_hook(after_router))
            return self.model(
                batch.input_ids.clamp(min=0),
                stats_mask=batch.mask,
                document_ids=batch.document_ids,
                targets=batch.targets,
                reduction="none",
                logits=False,
            ).loss

    @contextmanager
    def with_top_k(self, top_k: int) -> Iterator[None]:
        """The routers renormalise their weights if they did so in training."""
        routers = self.model.routers()
        trained = [router.moe for router in routers]
        try:
            for router, moe in zip(routers, trained, strict=True):
                config = dataclasses.replace(moe.router, renormalize=moe.renormalizes)
                router.moe = dataclasses.replace(moe, top_k=top_k, router=config, target_experts=None)
            yield
        finally:
            for router, moe in zip(routers, trained, strict=True):
                router.moe = moe

    def similarity(self, layer: int, inputs: Tensor) -> Tensor:
        return expert_similarity(self.model.moe_layers()[layer].experts, inputs)

    def diagnose(self, observation: Observation) -> dict[str, str]:
        return diagnose(observation, self.model.arch)
