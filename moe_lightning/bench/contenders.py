"""The contenders: the models that are timed against each other, behind one interface."""

import copy
from dataclasses import dataclass, field, replace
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

# These are transformers' implementations of the experts. Its others would download their kernels.
IMPLEMENTATIONS = ("grouped_mm", "eager", "batched_mm")
BATCHED_MM_MAX_BYTES = 2**28  # batched_mm copies an expert's weights for each token that goes to it
# At this learning rate the optimiser does all its work, but the routing stays the same for every contender.
NEGLIGIBLE_RATE = 1e-12


def with_negligible_rates(config: OptimConfig) -> OptimConfig:
    rates: dict[str, Any] = dict.fromkeys(OWN_RATES, None)
    rates["lr"] = NEGLIGIBLE_RATE
    rates["muon_lr"] = NEGLIGIBLE_RATE
    return replace(config, **rates)


def timed_layer_index(arch: Architecture) -> int:
    """The block whose feed-forward layer is timed on its own: the first one with experts, if any has them."""
    return arch.moe_layers[0] if arch.moe else 0


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class Ours:
    """A model of this package as a contender."""

    def __init__(self, model: CausalLM, case: Case) -> None:
        self.model = model.to(case.device, case.weight_dtype)
        model.checkpoint_activations = case.checkpointing
        self.blocks = list(model.blocks)
        self.layer: nn.Module = model.get_submodule(f"blocks.{timed_layer_index(case.arch)}.ffn")
        self.optimizer = build_optimizer(model, with_negligible_rates(case.optim))
        self.compiled = case.compile

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(inputs).logits

    def layer_output(self, x: Tensor, inputs: Tensor) -> Tensor:
        if not hasattr(self.layer, "router"):
            return self.layer(x)
        output, _routing = self.layer(x, inputs)
        return output

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.model(inputs, targets=targets).loss

    def decode(self, prompt: Tensor, tokens: int) -> list[int]:
        return generate(self.model, prompt.tolist(), tokens, temperature=0)[0]


class Theirs:
    """A model of transformers as a contender. It gets our optimiser, so that only the models differ."""

    def __init__(self, model: Any, case: Case) -> None:
        self.model = model.to(case.device, case.weight_dtype).train()
        if case.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self.blocks = list(model.model.layers)
        self.layer: nn.Module = self.blocks[timed_layer_index(case.arch)].mlp
        self.optimizer = self._build_optimizer(with_negligible_rates(case.optim), case.backend)
        self.compiled = case.compile

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(inputs, use_cache=False).logits

    def layer_output(self, x: Tensor, inputs: Tensor) -> Tensor:
        return self.layer(x)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss_function = torch.compile(cross_entropy) if self.compiled else cross_entropy
        return loss_function(self.logits(inputs), targets)

    def decode(self, prompt: Tensor, tokens: int) -> list[int]:
        with_prompt = self.model.generate(prompt, max_new_tokens=tokens, do_sample=False, use_cache=True)
        return with_prompt[0, prompt.shape[1] :].tolist()

    def _build_optimizer(self, config: OptimConfig, backend: str) -> torch.optim.Optimizer:
        rules: dict[nn.Parameter, Rule] = {}
        for name, parameter in self.model.named_parameters():
            # Some families always have a shared expert. For a model without one, its matrices are empty.
            is_matrix = "_proj" in name and parameter.ndim > 1 and parameter.numel() > 0
            rules[parameter] = "muon" if config.name == "muon" and is_matrix else "adamw"
        return optimizer_for(rules, config, backend)


Contender = Ours | Theirs
SomeContender = TypeVar("SomeContender", Ours, Theirs)


@dataclass
class TransformersContenders:
    """transformers' ways to run one model, and the reason for each way that cannot run it, both by name."""

    contenders: dict[str, Theirs] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)


def copy_sharing_weights(contender: SomeContender) -> SomeContender:
    """New modules around the same weights and optimiser, so that one more contender takes no more memory."""
    shared = [*contender.model.parameters(), contender.optimizer]
    return copy.deepcopy(contender, memo={id(each): each for each in shared})


def build(arch: Architecture, backend: str) -> CausalLM:
    # If the layers' outputs started at zero, every contender would agree with every other.
    return CausalLM(replace(arch, zero_init_outputs=False), backend, seed=0)


def our_contenders(case: Case, reference: bool) -> dict[str, Ours]:
    """Our model as `ours`, its twin as `dense`, and if asked, our model on the plain loop as `reference`."""
    ours = Ours(build(case.arch, case.backend), case)
    contenders = {"ours": ours}
    if case.arch.moe is None:
        return contenders
    contenders["dense"] = Ours(build(case.arch.dense_twin(), case.backend), case)
    if reference:
        contenders["reference"] = copy_sharing_weights(ours)
        for layer in contenders["reference"].model.moe_layers():
            layer.experts.backend = "reference"
    return contenders


def transformers_contenders(case: Case, tokens_per_call: int) -> TransformersContenders:
    """transformers' model with the weights of `ours`, once for each implementation of the experts."""
    found = TransformersContenders()
    try:
        theirs = Theirs(to_transformers(build(case.arch, case.backend)), case)
    except UserError as error:
        found.left_out["transformers"] = str(error).splitlines()[0]
        return found

    arch = case.arch
    if arch.moe is None:
        found.contenders["transformers"] = theirs
    else:
        expert_bytes = 3 * arch.d_model * arch.d_expert * case.weight_dtype.itemsize
        copied_bytes = tokens_per_call * arch.moe.top_k * expert_bytes
        for implementation in IMPLEMENTATIONS:
            name = f"transformers {implementation}"
            if implementation == "batched_mm" and copied_bytes > BATCHED_MM_MAX_BYTES:
                found.left_out[name] = (
                    f"it would copy {copied_bytes / 2**30:.1f} GiB of weights in each layer"
                )
                continue
            found.contenders[name] = copy_sharing_weights(theirs)
            found.contenders[name].model.set_experts_implementation(implementation)

    if case.compile_transformers and not case.compile:
        for name, uncompiled in list(found.contenders.items()):
            compiled = copy_sharing_weights(uncompiled)
            compiled.compiled = True
            found.contenders[f"{name} compiled"] = compiled
    return found
