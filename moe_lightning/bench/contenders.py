"""The models that are timed against each other, behind one interface."""

import copy
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_lightning.bench.cases import Case
from moe_lightning.config.optim import OWN_RATES, OptimConfig
from moe_lightning.convert.exporting import to_transformers
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.generation import generate
from moe_lightning.model.transformer import CausalLM
from moe_lightning.training.optim.building import Rule, build_optimizer, optimizer_for

IMPLEMENTATIONS = ("grouped_mm", "eager", "batched_mm")  # the others download their kernels
BATCHED_MM_BYTES = 2**28
# The optimiser does all its work, but the routing stays as it is, and the same for every contender.
STILL_RATE = 1e-12


def still(config: OptimConfig) -> OptimConfig:
    rates: dict[str, Any] = dict.fromkeys(OWN_RATES) | {"lr": STILL_RATE, "muon_lr": STILL_RATE}
    return replace(config, **rates)


def timed_layer(arch: Architecture) -> int:
    return arch.moe_layers[0] if arch.moe else 0


class Ours:
    def __init__(self, model: CausalLM, case: Case) -> None:
        self.model = model.to(case.device, case.weight_dtype)
        model.checkpoint_activations = case.checkpointing
        self.blocks = list(model.blocks)
        self.layer: nn.Module = model.get_submodule(f"blocks.{timed_layer(case.arch)}.ffn")
        self.optimizer = build_optimizer(model, still(case.optim))
        self.compiled = case.compile

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(inputs).logits

    def layer_output(self, x: Tensor, inputs: Tensor) -> Tensor:
        return self.layer(x, inputs)[0] if hasattr(self.layer, "router") else self.layer(x)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.model(inputs, targets=targets).loss

    def decode(self, prompt: Tensor, tokens: int) -> list[int]:
        return generate(self.model, prompt.tolist(), tokens, temperature=0)[0]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class Theirs:
    def __init__(self, model: Any, case: Case) -> None:
        self.model = model.to(case.device, case.weight_dtype).train()
        if case.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self.blocks = list(model.model.layers)
        self.layer: nn.Module = self.blocks[timed_layer(case.arch)].mlp
        self.optimizer = self._optimizer(still(case.optim), case.backend)
        self.compiled = case.compile

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(inputs, use_cache=False).logits

    def layer_output(self, x: Tensor, inputs: Tensor) -> Tensor:
        return self.layer(x)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        score = torch.compile(cross_entropy) if self.compiled else cross_entropy
        return score(self.logits(inputs), targets)

    def _optimizer(self, config: OptimConfig, backend: str) -> torch.optim.Optimizer:
        """Our own, so that the models alone differ."""
        rules: dict[nn.Parameter, Rule] = {}
        for name, parameter in self.model.named_parameters():
            # A family that always has shared experts stands in for none with a width of 0.
            is_matrix = "_proj" in name and parameter.ndim > 1 and parameter.numel() > 0
            rules[parameter] = "muon" if config.name == "muon" and is_matrix else "adamw"
        return optimizer_for(rules, config, backend)

    def decode(self, prompt: Tensor, tokens: int) -> list[int]:
        whole = self.model.generate(prompt, max_new_tokens=tokens, do_sample=False, use_cache=True)
        return whole[0, prompt.shape[1] :].tolist()


Contender = Ours | Theirs
Either = TypeVar("Either", Ours, Theirs)


def variant(contender: Either) -> Either:
    """New modules around the same weights and optimiser, so that one more arm takes no more memory."""
    shared = [*contender.model.parameters(), contender.optimizer]
    return copy.deepcopy(contender, {id(each): each for each in shared})


def build(arch: Architecture, backend: str) -> CausalLM:
    # With outputs that start at zero, every contender would agree with every other.
    return CausalLM(replace(arch, zero_init_outputs=False), backend, seed=0)


def our_contenders(case: Case, reference: bool) -> dict[str, Contender]:
    """`ours` first. All but `dense` have the same weights."""
    ours = Ours(build(case.arch, case.backend), case)
    contenders: dict[str, Contender] = {"ours": ours}
    if case.arch.moe is not None:
        contenders["dense"] = Ours(build(case.arch.dense_twin(), case.backend), case)
        if reference:
            contenders["reference"] = plain = variant(ours)
            for layer in plain.model.moe_layers():
                layer.experts.backend = "reference"  # the plain loop over experts, and all else the same
    return contenders


def peers(case: Case, tokens: int) -> dict[str, Contender | str]:
    """transformers with the weights of `ours`, for calls on this many tokens, or why it cannot run."""
    try:
        theirs = Theirs(to_transformers(build(case.arch, case.backend)), case)
    except UserError as error:
        return {"transformers": str(error).splitlines()[0]}
    arch, found = case.arch, dict[str, Contender | str]()
    if arch.moe is None:
        found["transformers"] = theirs
    else:
        copied = tokens * arch.moe.top_k * 3 * arch.d_model * arch.d_expert * case.weight_dtype.itemsize
        for implementation in IMPLEMENTATIONS:
            name = f"transformers {implementation}"
            if implementation == "batched_mm" and copied > BATCHED_MM_BYTES:
                found[name] = f"it would copy {copied / 2**30:.1f} GiB of weights in each layer"
                continue
            found[name] = peer = variant(theirs)
            peer.model.set_experts_implementation(implementation)
    if case.compile_transformers and not case.compile:
        for name, plain in list(found.items()):
            if isinstance(plain, Theirs):
                found[f"{name} compiled"] = peer = variant(plain)
                peer.compiled = True
    return found
