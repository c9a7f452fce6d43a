"""A model of transformers, as a RoutedModel, with no code for any one family.

Nearly all families call `experts(hidden_states, top_k_index, top_k_weights)`, and a hook before that call
sees and overrules the routing. Their routers differ more, so a trial pass checks whether what a router
returns really is its logits.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_lightning.analysis.health import Observation, symptoms
from moe_lightning.analysis.routed_model import Hook, Routes
from moe_lightning.analysis.similarity import cosines
from moe_lightning.analysis.windows import Windows
from moe_lightning.errors import UserError
from moe_lightning.model.routers import normalize

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Score = Callable[[Tensor], Tensor]
SCORES: tuple[Score, ...] = (partial(torch.softmax, dim=-1), torch.sigmoid)
TRIAL_TOKENS = 16


def find_experts(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that are called in that way, and their names. The model may be on the meta device."""
    return {
        module: name
        for name, module in model.named_modules()
        if name.endswith(".experts")
        and hasattr(module, "num_experts")
        and len(inspect.signature(module.forward).parameters) == 3
    }


def _misfit(score: Score, routes: Routes) -> Tensor:
    """How far the weights are from being proportional to the scores of the logits. 0 if they are."""
    assert routes.logits is not None
    scores = score(routes.logits.float()).gather(-1, routes.experts)
    log_ratios = (routes.weights.float() / scores).log()  # [tokens, top_k]
    # Each token may have its own factor. But any single weight would fit that, so then all must share one.
    dim = 1 if log_ratios.shape[1] > 1 else 0
    return (log_ratios - log_ratios.mean(dim, keepdim=True)).abs().mean()


def find_score(trial: list[Routes], num_experts: int) -> Score | None:
    """The function of the logits to which each token's weights are proportional.

    None if there is none: then the router scores in its own way, or what it returns is not its logits.
    """
    for routes in trial:
        if routes.logits is None or routes.logits.shape != (len(routes.experts), num_experts):
            return None

    def worst_misfit(score: Score) -> float:
        misfits = torch.stack([_misfit(score, routes) for routes in trial])
        return float(misfits.max().nan_to_num(torch.inf))

    best = min(SCORES, key=worst_misfit)
    tolerance = max(1e-5, torch.finfo(trial[0].inputs.dtype).eps)
    return best if worst_misfit(best) < tolerance else None


class TransformersModel:
    def __init__(self, model: "PreTrainedModel", context_length: int) -> None:
        self.model = model
        self.context_length = context_length
        self._names = find_experts(model)
        self._score: Score | None = None
        self._called: list[Any] = []  # the experts of the latest pass. A looped model calls one several times

        trial = self._trial_pass()
        self.num_experts = int(self._called[0].num_experts)
        self.expert_counts = [self.num_experts] * len(self._called)
        self.top_k = trial[0].experts.shape[1]
        self._score = find_score(trial, self.num_experts)
        self.layers = self._layer_numbers()
        self.router = self._router_name()
        self.reachable_experts = self._reachable_experts()

    def _trial_pass(self) -> list[Routes]:
        """Each layer's routes for a few tokens. Refuses a model whose layers are not all alike."""
        trial: list[Routes] = []
        ids = torch.arange(min(TRIAL_TOKENS, self.context_length))[None]
        self.token_losses(Windows(ids), lambda _layer, routes: trial.append(routes))
        expert_counts = {int(experts.num_experts) for experts in self._called}
        top_ks = {routes.experts.shape[1] for routes in trial}
        routes_all_tokens = all(len(routes.experts) == ids.numel() for routes in trial)
        if len(expert_counts) != 1 or len(top_ks) != 1 or not routes_all_tokens:
            raise UserError(
                f"analyze cannot read this {self.model.config.model_type} model: its MoE layers must each "
                "route every token of a text, and agree in their number of experts and their top_k"
            )
        return trial

    def _layer_numbers(self) -> list[int]:
        """The numbers in the modules' names, if each call has its own. Otherwise the calls are counted."""
        matches = [re.search(r"\.(\d+)\.", self._names[experts]) for experts in self._called]
        numbers = [int(match[1]) for match in matches if match]
        if len(set(numbers)) == len(self._called):
            return numbers
        return list(range(len(self._called)))

    def _router_name(self) -> str:
        router = self._router_of(self._called[0])
        if router is None:
            router = self._block_of(self._called[0])
        return type(router).__name__

    def _reachable_experts(self) -> int:
        config = self.model.config.get_text_config()
        groups = getattr(config, "n_group", None)
        top_groups = getattr(config, "topk_group", None)
        if groups and top_groups:
            return self.num_experts // groups * top_groups
        return self.num_experts

    def _block_of(self, experts: nn.Module) -> nn.Module:
        return self.model.get_submodule(self._names[experts].removesuffix(".experts"))

    def _router_of(self, experts: nn.Module) -> nn.Module | None:
        parts = dict(self._block_of(experts).named_children())
        return parts.get("router", parts.get("gate"))

    def _routes(self, args: tuple[Tensor, ...], router_output: Any) -> Routes:
        """From the arguments of a call of the experts, and what their router returned before it."""
        inputs, experts, weights = (argument.flatten(0, -2) for argument in args)
        if not isinstance(router_output, Tensor):
            return Routes(inputs, experts, weights)
        logits = router_output.flatten(0, -2).float()
        probs = None if self._score is None else normalize(self._score(logits))
        return Routes(inputs, experts, weights, logits=logits, probs=probs)

    @torch.no_grad()
    def token_losses(self, batch: Windows, hook: Hook) -> Tensor | None:
        batch = batch.to(self.model.device)
        self._called = []
        router_outputs: dict[nn.Module, Any] = {}  # by the experts that they are for

        def after_router(module: nn.Module, _router: nn.Module, _args: Any, output: Any) -> None:
            router_outputs[module] = output[0] if isinstance(output, tuple) else output

        def before_experts(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            layer = len(self._called)
            self._called.append(module)
            routes = self._routes(args, router_outputs.pop(module, None))
            wanted = hook(layer, routes)
            if wanted is None:
                return None
            # An empty slot needs a valid index. Any will do, since its weight is 0.
            experts = routes.experts.where(wanted.experts < 0, wanted.experts)
            return args[0], experts.view_as(args[1]), wanted.weights.view_as(args[2])

        with ExitStack() as hooks:
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(before_experts))
                router = self._router_of(module)
                if router is not None:
                    hooks.enter_context(router.register_forward_hook(partial(after_router, module)))
            output = self.model(input_ids=batch.input_ids.clamp(min=0), use_cache=False)
        if batch.targets is None:
            return None
        rows = zip(output.logits, batch.targets, strict=True)  # one at a time, since float32 logits are large
        return torch.stack([F.cross_entropy(row.float(), targets, reduction="none") for row, targets in rows])

    @contextmanager
    def with_top_k(self, top_k: int) -> Iterator[None]:
        parts = {part for module in self._names for part in self._block_of(module).modules()}
        holders: list[Any] = [part for part in parts if getattr(part, "top_k", None) == self.top_k]
        try:
            for part in holders:
                part.top_k = top_k
            yield
        finally:
            for part in holders:
                part.top_k = self.top_k

    @torch.no_grad()
    def similarity(self, layer: int, inputs: Tensor) -> Tensor:
        # Each expert gets all of the inputs, with a weight of 1.
        experts = torch.arange(self.num_experts).repeat_interleave(len(inputs))[:, None].to(inputs.device)
        x = inputs.repeat(self.num_experts, 1)
        outputs = self._called[layer](x, experts, x.new_ones(experts.shape))
        return cosines(outputs.reshape(self.num_experts, -1).float())

    def diagnose(self, observation: Observation) -> dict[str, str]:
        return symptoms(observation, self.layers, self.top_k)
