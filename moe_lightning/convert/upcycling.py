"""From a dense model to an MoE whose experts start as copies of it (Komatsuzaki et al. 2023)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from moe_lightning.convert.agreement import Conversion, logit_difference
from moe_lightning.convert.assembling import assemble
from moe_lightning.convert.families import choose_family
from moe_lightning.errors import UserError, require, warn
from moe_lightning.model.architecture import Architecture, MoEConfig, RouterConfig
from moe_lightning.model.routers import Router
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.atomic import require_free
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.derived import write_run
from moe_lightning.runs.loading import allowed_parts, load_model
from moe_lightning.seeding import seeded


def upcycle(
    dense: CausalLM,
    num_experts: int = 8,
    top_k: int = 2,
    dense_layers: int = 0,
    every: int = 1,
    score: Literal["softmax", "sigmoid"] = "softmax",
    noise: float = 0.0,
    reinit: float = 0.0,
    seed: int = 0,
) -> CausalLM:
    """An MoE that computes what `dense` does, unless `noise` or `reinit` makes its experts differ.

    Args:
        dense: The model to copy.
        num_experts: How many copies of each feed-forward network to make.
        top_k: How many experts each token takes.
        dense_layers: This many leading layers stay dense.
        every: After those, every n-th layer is an MoE layer.
        score: What turns the router's logits into scores.
        noise: Add Gaussian noise of this many standard deviations of each matrix to its copies.
        reinit: Draw this fraction of each expert's hidden units anew (Nakamura et al. 2025).
        seed: The seed of the routers, the noise and the new units.
    """
    require_dense(dense.arch)
    require(0 <= noise < math.inf, f"noise must be 0 or more, not {noise}")
    require(0 <= reinit <= 1, f"reinit must be from 0 to 1, not {reinit}")
    # Whichever copies a token takes, they compute the dense network if their weights sum to 1.
    router = RouterConfig(score=score, renormalize=True)
    moe = MoEConfig(
        num_experts=num_experts,
        top_k=top_k,
        d_expert=dense.arch.d_ff,
        dense_layers=dense_layers,
        every=every,
        router=router,
    )
    arch = replace(dense.arch, moe=moe)
    if top_k == 1:
        warn("with top_k=1 a token's one weight is always 1, so only balancers will move the router")

    state = {name: tensor.to("cpu", torch.float32, copy=True) for name, tensor in dense.state_dict().items()}
    for layer in arch.moe_layers:
        ffn = f"blocks.{layer}.ffn."
        names = [name for name in state if name.startswith(ffn)]
        experts = {}
        for name in names:
            experts[name.removeprefix(ffn)] = torch.stack([state.pop(name)] * num_experts)
        with seeded(seed, "upcycle", layer):
            state.update(Router(arch, layer).state_dict(prefix=f"{ffn}router."))
            if noise or reinit:
                for w_in, w_out in zip(experts["w_in"], experts["w_out"], strict=True):
                    _break_symmetry([*w_in.split(dense.arch.d_ff), w_out.T], noise, reinit)
        state.update({f"{ffn}experts.{name}": tensor for name, tensor in experts.items()})
    return assemble(arch, state)


def require_dense(arch: Architecture) -> None:
    require(arch.moe is None, "this model already has experts. Upcycle a dense one (model.arch.moe=null)")
    if arch.parts.block is not None:
        raise UserError(
            f"{arch.parts.block.class_path} cannot be upcycled: we do not know how it uses its feed-forward"
        )


def _break_symmetry(matrices: list[Tensor], noise: float, reinit: float) -> None:
    """Change one expert in place. Each matrix is [hidden, d_model]: a row for each hidden unit."""
    hidden = len(matrices[0])
    units = torch.randperm(hidden)[: round(reinit * hidden)]
    for matrix in matrices:
        if len(units):
            old = matrix[units]
            matrix[units] = old.mean() + old.std() * torch.randn(old.shape)
        if noise:
            matrix += noise * matrix.std() * torch.randn(matrix.shape)


def upcycle_run(run: str | Path, new: str | Path, allow: Sequence[str] = (), **options: Any) -> Conversion:
    """Write `upcycle(run's model, **options)` as a new run."""
    require_free(new)
    checkpoint = Checkpoint(run)
    require_dense(checkpoint.arch)
    dense = load_model(checkpoint, allowed_parts(checkpoint.arch, allow))
    model = upcycle(dense, **options)
    difference = logit_difference(model, dense)
    refusal = _export_refusal(model.arch)
    if refusal is not None and _export_refusal(dense.arch) is None:
        warn(f"unlike {run}, {new} will not export: {refusal}")

    write_run(new, model, checkpoint.tokenizer, checkpoint.as_origin("upcycle"))
    return Conversion(model, difference, checkpoint.tokenizer)


def _export_refusal(arch: Architecture) -> str | None:
    try:
        choose_family(arch)
    except UserError as error:
        return str(error).partition("\n")[0]
    return None
