"""One of our own models, as a RoutedModel."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from moe_lightning.analysis.health import Observation, diagnose
from moe_lightning.analysis.routed_model import Hook, Routes
from moe_lightning.analysis.similarity import expert_similarity
from moe_lightning.analysis.windows import Windows
from moe_lightning.model.routing import Routing
from moe_lightning.model.transformer import CausalLM


def _after_router(
    hook: Hook, layer: int, _router: nn.Module, args: tuple[Tensor, ...], routing: Routing
) -> Routing:
    """A forward hook that shows a router's choice to `hook`, and follows its answer."""
    experts = routing.experts
    if routing.empty is not None:
        experts = experts.masked_fill(routing.empty, -1)
    routes = Routes(args[0], experts, routing.weights, routing.passthrough, routing.logits, routing.probs)
    wanted = hook(layer, routes)
    if wanted is None:
        return routing
    empty = wanted.experts < 0
    return routing._replace(
        experts=routing.experts.where(empty, wanted.experts),  # in a Routing, an empty slot has a valid index
        weights=wanted.weights,
        empty=empty,
        passthrough=wanted.passthrough,
    )


class OwnModel:
    def __init__(self, model: CausalLM, context_length: int | None = None) -> None:
        moe = model.arch.moe
        assert moe is not None
        self.model = model
        self.router = moe.router.class_path
        self.layers = list(model.arch.moe_layers)
        self.num_experts = moe.num_experts
        self.top_k = moe.top_k
        self.reachable_experts = moe.num_experts // moe.router.groups * moe.router.top_groups
        self.context_length = context_length or model.arch.context_length

    def token_losses(self, batch: Windows, hook: Hook) -> Tensor | None:
        batch = batch.to(self.model.token_embedding.weight.device)
        with ExitStack() as hooks:
            for index, layer in enumerate(self.model.moe_layers()):
                hooks.enter_context(layer.router.register_forward_hook(partial(_after_router, hook, index)))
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
        routers = [layer.router for layer in self.model.moe_layers()]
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
